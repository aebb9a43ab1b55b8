#include "harness/contract/errors.h"
#include "harness/contract/sha256.h"
#include "harness/data/dataset.h"
#include "harness/data/record.h"

#include <algorithm>

namespace twinstep {
namespace {

Document piece_of(const Document& whole, int64_t first, int64_t max_length) {
  const int64_t end = std::min(first + max_length, whole.length());
  return {{whole.input_ids.begin() + first, whole.input_ids.begin() + end},
          {whole.labels.begin() + first, whole.labels.begin() + end}};
}

std::string locate(const DataSpec& spec, int64_t line_number) {
  return fmt::format("{}:{}", spec.path.value_or("").string(), line_number);
}

Document parse_line(const std::string& line, const DataSpec& spec, int64_t vocab_size,
                    const std::string& where) {
  const size_t first = line.find_first_not_of(" \t");
  const bool opens_record = line.find_first_not_of("{ \t\r") == std::string::npos;
  if (first != std::string::npos && (line[first] == '[' || opens_record)) {
    throw InputError(
        "{}: this is an array or a record over several lines; write JSONL, with one "
        "whole record on each line",
        where);
  }
  return document_of(parse_json(line, where), spec, vocab_size, where);
}

class JsonlDataset final : public Dataset {
 public:
  JsonlDataset(DataSpec spec, int64_t vocab_size)
      : spec_(std::move(spec)),
        vocab_size_(vocab_size),
        file_(open_input(spec_.path.value_or(""))) {
    Sha256 hash;
    const auto add = [&](const std::vector<int64_t>& ids) {
      hash.add({reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(int64_t)});
    };
    report_ =
        scan_jsonl(spec_, vocab_size, [&](const Document& document, const DocumentPlace& place) {
          places_.push_back(place);
          add({document.length()});
          add(document.input_ids);
          add(document.labels);
        });
    fingerprint_ = hash.finish();
  }

  int64_t size() const override { return std::ssize(places_); }
  const DataReport& report() const override { return report_; }
  std::string fingerprint() const override { return fingerprint_; }

  Document document(int64_t index) const override {
    const DocumentPlace& place = places_.at(index);
    const std::string where = locate(spec_, place.line_number);
    if (place.line_number != cached_line_) {  // the pieces of a long record parse it once
      std::string line;
      file_.clear();
      std::getline(file_.seekg(place.line_offset), line);
      cached_ = parse_line(line, spec_, vocab_size_, where + " (changed during the run)");
      cached_line_ = place.line_number;
    }
    if (place.first_token >= cached_.length()) throw RunError("{}: changed during the run", where);
    return piece_of(cached_, place.first_token, spec_.max_length);
  }

 private:
  DataSpec spec_;
  int64_t vocab_size_;
  DataReport report_;
  std::string fingerprint_;
  std::vector<DocumentPlace> places_;
  mutable std::ifstream file_;
  mutable Document cached_;
  mutable int64_t cached_line_ = 0;
};

}  // namespace

DataReport scan_jsonl(const DataSpec& spec, int64_t vocab_size,
                      const std::function<void(const Document&, const DocumentPlace&)>& visit) {
  const Path path = spec.path.value_or("");
  std::ifstream file = open_text(path);
  DataReport report;
  int64_t next_offset = file.tellg();
  std::string line;
  for (int64_t number = 1; report.records != spec.limit && std::getline(file, line); ++number) {
    const int64_t offset = std::exchange(next_offset, next_offset + std::ssize(line) + 1);
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    const Document whole = parse_line(line, spec, vocab_size, locate(spec, number));
    report.records += 1;

    if (whole.length() > spec.max_length) {
      if (spec.overlong == Overlong::error) {
        throw InputError(
            "{}: the record has {} tokens, and max_length is {}; raise that, or set "
            "overlong to split or truncate",
            locate(spec, number), whole.length(), spec.max_length);
      }
      report.overlong_records += 1;
    }
    const int64_t kept = spec.overlong == Overlong::split
                             ? whole.length()
                             : std::min(whole.length(), spec.max_length);
    report.tokens += kept;
    report.dropped_tokens += whole.length() - kept;
    report.dropped_targets += whole.targets();
    for (int64_t first = 0; first < kept; first += spec.max_length) {
      const Document piece = piece_of(whole, first, spec.max_length);
      report.documents += 1;
      report.dropped_targets -= piece.targets();
      visit(piece, {offset, number, first});
    }
  }
  if (file.bad()) throw RunError("{}: reading it failed", path.string());
  if (report.records == 0) {
    throw InputError("{}: holds no record; write one JSON object on each line", path.string());
  }
  return report;
}

std::unique_ptr<Dataset> open_jsonl(const DataSpec& spec, int64_t vocab_size) {
  return std::make_unique<JsonlDataset>(spec, vocab_size);
}

}  // namespace twinstep
