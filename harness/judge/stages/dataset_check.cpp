#include "harness/judge/stages/dataset_check.h"

#include <fmt/format.h>

namespace twinstep {
namespace {

size_t hash_of(const std::vector<int64_t>& ids) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(int64_t)});
}

size_t hash_of(const Document& document) {
  std::vector<int64_t> both = document.input_ids;
  both.insert(both.end(), document.labels.begin() + 1, document.labels.end());  // the targets
  return hash_of(both);
}

}  // namespace

void DatasetCheck::add(const Document& document) {
  ++unused_[hash_of(document)];
  token_hashes_.insert(hash_of(document.input_ids));
  ++size_;
}

Comparisons DatasetCheck::compare(const std::vector<Document>& documents, bool from_first_step) {
  taken_ += std::ssize(documents);
  // That holds too where a loader drops the last, short batch of an epoch, or fills it up.
  const bool first_epoch = from_first_step && taken_ <= size_;

  int64_t relabelled = 0;
  int64_t foreign = 0;
  int64_t repeated = 0;
  for (const Document& document : documents) {
    if (const auto copies = unused_.find(hash_of(document)); copies != unused_.end()) {
      repeated += --copies->second < 0 && first_epoch ? 1 : 0;
    } else {
      ++(token_hashes_.contains(hash_of(document.input_ids)) ? relabelled : foreign);
    }
  }
  const auto count = [&](const char* quantity, int64_t wrong, const char* how) {
    return Comparison{.stage = Stage::data,
                      .quantity = quantity,
                      .error = static_cast<double>(wrong),
                      .hint = wrong == 0 ? ""
                                         : fmt::format("{} of the step's {} documents {}", wrong,
                                                       documents.size(), how)};
  };
  return {count("documents", foreign, "are not in the data set: cut, joined, or from elsewhere"),
          count("labels", relabelled, "have other labels than in the data set"),
          count("repeats", repeated, "have come before in this epoch, on this rank or another")};
}

}  // namespace twinstep
