#include "harness/input/data/record.h"

#include "harness/io/errors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

namespace twinstep {
namespace {

bool has(const Json& record, const std::string& field) {
  return record.contains(field) && !record[field].is_null();
}

class RecordReader {
 public:
  RecordReader(const Json& record, int64_t vocab_size, const std::string& where)
      : record_(record), vocab_size_(vocab_size), where_(where) {}

  Document from_ids() const {
    Document document{.input_ids = ids("input_ids", /*labels=*/false)};
    document.labels = has(record_, "labels") ? ids("labels", /*labels=*/true) : document.input_ids;
    if (document.input_ids.empty()) {
      throw InputError("{}: input_ids is empty; remove the record", where_);
    }
    if (document.labels.size() != document.input_ids.size()) {
      throw InputError(
          "{}: {} labels for {} input_ids; give one for each, unshifted, and -100 to "
          "ignore one",
          where_, document.labels.size(), document.input_ids.size());
    }
    if (has(record_, "attention_mask") &&
        std::ranges::count(record_["attention_mask"], Json(0)) > 0) {
      throw InputError("{}: attention_mask marks padding; store the record unpadded", where_);
    }
    return document;
  }

  Document from_text(const std::string& prompt, const std::string& completion) const {
    if (vocab_size_ <= kEndOfText) {
      throw InputError(
          "{}: text needs a vocabulary of at least {} (bytes and an end mark), and the "
          "model has {}; raise vocab_size or give input_ids",
          where_, kEndOfText + 1, vocab_size_);
    }
    Document document;
    for (const unsigned char byte : prompt + completion) document.input_ids.push_back(byte);
    document.input_ids.push_back(kEndOfText);
    document.labels = document.input_ids;
    std::fill_n(document.labels.begin(), prompt.size(), kIgnoredLabel);
    return document;
  }

  std::string text(const std::string& field) const {
    if (!record_[field].is_string()) {
      throw InputError("{}: {} is {}; it must be a string", where_, field,
                       abbreviated(record_[field]));
    }
    return record_[field];
  }

 private:
  std::vector<int64_t> ids(const std::string& field, bool labels) const {
    const Json& array = record_[field];
    if (!array.is_array()) {
      throw InputError("{}: {} is {}; it must be an array of token ids", where_, field,
                       abbreviated(array));
    }
    std::vector<int64_t> ids;
    for (const Json& element : array) {
      const double id = element.is_number() ? element.get<double>() : NAN;
      const bool token = id >= 0 && id < static_cast<double>(vocab_size_) && id == std::floor(id);
      if (!token && !(labels && id == kIgnoredLabel)) {
        throw InputError(
            "{}: {}[{}] is {}; it must be a whole number from 0 to {} (vocab_size - 1){}", where_,
            field, ids.size(), abbreviated(element), vocab_size_ - 1, labels ? ", or -100" : "");
      }
      ids.push_back(static_cast<int64_t>(id));
    }
    return ids;
  }

  const Json& record_;
  int64_t vocab_size_;
  const std::string& where_;
};

}  // namespace

Json text_of(const Json& record, const DataSpec& spec) {
  if (has(record, "input_ids")) return {};
  if (has(record, spec.prompt_field) && has(record, spec.completion_field)) {
    return {{"prompt", record[spec.prompt_field]}, {"completion", record[spec.completion_field]}};
  }
  for (const char* field : {"text", "messages"}) {
    if (has(record, field)) return {{field, record[field]}};
  }
  return {};
}

Document document_of(const Json& record, const DataSpec& spec, int64_t vocab_size,
                     const std::string& where) {
  if (!record.is_object()) {
    throw InputError("{}: holds {}; a record must be one JSON object, {{...}}", where,
                     abbreviated(record));
  }
  const RecordReader reader(record, vocab_size, where);
  if (has(record, "input_ids")) return reader.from_ids();
  const Json text = text_of(record, spec);
  if (text.contains("prompt")) {
    return reader.from_text(reader.text(spec.prompt_field), reader.text(spec.completion_field));
  }
  if (text.contains("text")) return reader.from_text("", reader.text("text"));
  if (text.contains("messages")) {
    throw InputError(
        "{}: messages need a tokenizer with a chat template; name a model that has one, "
        "or a tokenizer",
        where);
  }

  std::vector<std::string> fields;
  for (const auto& [field, value] : record.items()) {
    fields.push_back(value.is_null() ? field + " (null)" : field);
  }
  throw InputError(
      "{}: a record needs input_ids, text, messages, or both {} and {}, and this one has {}; "
      "name its fields with prompt_field and completion_field",
      where, spec.prompt_field, spec.completion_field,
      fields.empty() ? "no fields" : fmt::format("{}", fmt::join(fields, ", ")));
}

}  // namespace twinstep
