#include "harness/input/data/token_record.h"

#include "harness/io/errors.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

namespace twinstep {
namespace {

using Numbers = std::vector<int64_t>;

class TokenRecord {
 public:
  TokenRecord(const Record& record, int64_t vocab_size)
      : record_(record), vocab_size_(vocab_size), tokens_(ids("input_ids")) {
    if (tokens_.empty()) throw InputError("{}: input_ids is empty; remove the record", where());
  }

  Document whole() const {
    Document document{.input_ids = tokens_, .labels = given("labels") ? ids("labels") : tokens_};
    if (document.labels.size() != tokens_.size()) {
      throw InputError(
          "{}: {} labels for {} input_ids; give one for each, unshifted, and -100 to ignore one",
          where(), document.labels.size(), tokens_.size());
    }
    for (const char* name : kTargetMasks) {
      const Numbers mask = per_token(name, 1);
      for (size_t i = 0; i < mask.size(); ++i) {
        if (mask[i] == 0) document.labels[i] = kIgnoredLabel;
      }
    }
    return document;
  }

  // A packed record may give them in three ways, which must agree.
  Numbers lengths() const {
    Numbers agreed;
    const char* source = nullptr;
    for (const auto& [name, lengths] : {std::pair{"seq_lengths", stated_lengths()},
                                        {"position_ids", lengths_by_position()},
                                        {"attention_mask", lengths_by_mask()}}) {
      if (lengths.empty()) continue;
      if (source != nullptr && lengths != agreed)
        record_.refuse(name, fmt::format("and {} divide the record differently", source));
      agreed = lengths;
      source = name;
    }
    return agreed.empty() ? Numbers{size()} : agreed;
  }

  // Empty if the record has none. Refuses padding.
  Numbers attention_mask() const {
    if (!record_.filled("attention_mask")) return {};
    Numbers mask = numbers("attention_mask", INT32_MAX);
    if (std::ranges::count(mask, 0) == 0) return mask;
    throw InputError("{}: attention_mask marks padding; store the record unpadded", where());
  }

 private:
  const std::string& where() const { return record_.where; }
  int64_t size() const { return std::ssize(tokens_); }
  bool given(const char* name) const { return record_.has(name) && record_[name] != ""; }

  Numbers numbers(const std::string& name, int64_t largest, std::string_view note = "") const {
    const Json parsed = record_[name].is_array() ? Json() : record_.structure(name);
    const Json& array = record_[name].is_array() ? record_[name] : parsed;
    if (!array.is_array()) {
      throw InputError("{}: {} is {}; it must be an array of whole numbers", where(), name,
                       abbreviated(array));
    }
    const bool labels = name == "labels";
    const bool mask = name.find("mask") != std::string::npos;
    Numbers numbers;
    for (const Json& element : array) {
      double number = element.is_number() ? element.get<double>() : NAN;
      if (mask && element.is_boolean()) number = element.get<bool>() ? 1 : 0;
      const bool fits =
          number >= 0 && number <= static_cast<double>(largest) && number == std::floor(number);
      if (!fits && !(labels && number == kIgnoredLabel)) {
        throw InputError("{}: {}[{}] is {}; it must be a whole number from 0 to {}{}{}", where(),
                         name, numbers.size(), abbreviated(element), largest, note,
                         labels ? ", or -100" : "");
      }
      numbers.push_back(static_cast<int64_t>(number));
    }
    return numbers;
  }

  Numbers ids(const char* name) const {
    return numbers(name, vocab_size_ - 1, " (vocab_size - 1)");
  }

  // Empty if the record has no such field.
  Numbers per_token(const char* name, int64_t largest) const {
    if (!given(name)) return {};
    Numbers values = numbers(name, largest);
    if (values.size() == tokens_.size()) return values;
    record_.refuse(name, fmt::format("has {} values for {} input_ids", values.size(), size()));
  }

  Numbers stated_lengths() const {
    if (!given("seq_lengths")) return {};
    Numbers lengths = numbers("seq_lengths", size());
    std::erase(lengths, 0);
    const int64_t sum = std::reduce(lengths.begin(), lengths.end());
    if (sum == size()) return lengths;
    record_.refuse("seq_lengths", fmt::format("adds up to {}, for {} input_ids", sum, size()));
  }

  Numbers lengths_by_position() const {
    Numbers lengths;
    for (const int64_t position : per_token("position_ids", INT32_MAX)) {
      if (position == 0) lengths.push_back(0);
      if (lengths.empty() || position != lengths.back()++)
        record_.refuse("position_ids", "must count 0, 1, 2, ... in each document");
    }
    return lengths;
  }

  // Some packers number the documents in the mask: 1 1 2 2 2.
  Numbers lengths_by_mask() const {
    Numbers lengths;
    int64_t last = 0;
    for (const int64_t mark : attention_mask()) {
      if (std::exchange(last, mark) != mark) lengths.push_back(0);
      ++lengths.back();
    }
    // A mask that is the same throughout says nothing, whatever its length.
    if (lengths.size() < 2) return {};
    if (std::reduce(lengths.begin(), lengths.end()) == size()) return lengths;
    record_.refuse("attention_mask", "numbers documents, and is not as long as input_ids");
  }

  const Record& record_;
  int64_t vocab_size_;
  Numbers tokens_;
};

}  // namespace

Document undivided_document(const Record& record, int64_t vocab_size) {
  const TokenRecord tokens(record, vocab_size);
  std::ignore = tokens.attention_mask();
  return tokens.whole();
}

std::vector<Document> documents_of_tokens(const Record& record, int64_t vocab_size) {
  record.refuse_any(kMedia, "is not supported: only text is");
  // Where no answer is marked, a label is the class of the whole text.
  if (record.filled("completion_mask") || record.filled("completion")) record.require_good_answer();
  const TokenRecord tokens(record, vocab_size);
  const Document whole = tokens.whole();
  std::vector<Document> documents;
  int64_t first = 0;
  for (const int64_t length : tokens.lengths()) {
    documents.push_back(whole.slice(first, length));
    first += length;
  }
  return documents;
}

}  // namespace twinstep
