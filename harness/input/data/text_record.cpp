#include "harness/input/data/text_record.h"

#include "harness/input/data/chat.h"
#include "harness/io/errors.h"

#include <algorithm>

namespace twinstep {
namespace {

constexpr const char* kBetweenParts = "\n\n";  // of a prompt
constexpr std::array kChatFields{"messages", "conversations", "conversation"};
constexpr std::array kAnswerFields{"output", "response"};  // to an `instruction`

class TextRecord {
 public:
  TextRecord(const Record& record, const DataSpec& spec) : record_(record), spec_(spec) {}

  Json read() {
    if (record_.has(spec_.prompt_field) && record_.has(spec_.completion_field))
      return pair(spec_.prompt_field, spec_.completion_field);
    if (record_.has("text")) return {{"prompt", ""}, {"completion", take("text")}};
    for (const char* name : kChatFields) {
      if (record_.has(name) && record_[name] != "") return chat("", name);
    }
    // Alpaca and Dolly. Not where the user has named fields, which a mistyped name would hide.
    const DataSpec usual;
    for (const char* name : kAnswerFields) {
      if (record_.has("instruction") && record_.has(name) &&
          spec_.prompt_field == usual.prompt_field &&
          spec_.completion_field == usual.completion_field) {
        return pair("instruction", name);
      }
    }
    throw InputError(
        "{}: a record needs input_ids, text, messages, or both {} and {}, and this one has {}; "
        "name its fields with prompt_field and completion_field",
        record_.where, spec_.prompt_field, spec_.completion_field, record_.field_names());
  }

  bool leaves(const char* name) const { return record_.filled(name) && !used_.contains(name); }

 private:
  std::string take(const std::string& name) {
    used_.insert(lower_case(name));
    return record_.text(name);
  }

  // Beside a `text`, these are only notes on it.
  void require_plain_answer() const {
    record_.require_good_answer();
    record_.refuse_any(kMedia, "is not supported: only text is");
  }

  std::string system() {
    for (const char* name : {"system", "system_prompt"}) {
      if (leaves(name)) return take(name);
    }
    return "";
  }

  Json chat(const std::string& prompt, const std::string& answer) {
    require_plain_answer();
    used_.insert({lower_case(prompt), lower_case(answer)});
    return chat_of(record_, spec_, system(), prompt, answer);
  }

  Json pair(const std::string& prompt_field, const std::string& completion_field) {
    require_plain_answer();
    if (record_[prompt_field].is_array() && record_[completion_field].is_array())
      return chat(prompt_field, completion_field);
    std::string prompt = take(prompt_field);
    const std::string completion = take(completion_field);
    for (const char* name : {"history", "tools"}) {
      if (leaves(name)) record_.refuse(name, "needs a chat: give the turns as messages");
    }
    for (const char* name : {"input", "context"}) {
      if (lower_case(prompt_field) == "instruction" && leaves(name))
        prompt += kBetweenParts + take(name);
    }
    if (const std::string first = system(); !first.empty()) prompt.insert(0, first + kBetweenParts);
    return {{"prompt", prompt}, {"completion", completion}};
  }

  const Record& record_;
  const DataSpec& spec_;
  std::set<std::string> used_;  // in lower case
};

}  // namespace

bool has_text(const Record& record, const DataSpec& spec) {
  const auto has = [&](std::string_view name) { return record.has(name); };
  return has("text") || std::ranges::any_of(kChatFields, has) ||
         (has(spec.prompt_field) && has(spec.completion_field)) ||
         (has("instruction") && std::ranges::any_of(kAnswerFields, has));
}

Json text_of(const Record& record, const DataSpec& spec, std::set<std::string>& unused) {
  record.refuse_any(kTargetMasks, "needs input_ids, and the record has none");
  record.refuse_any(kBoundaries, "needs input_ids, and the record has none");
  TextRecord reader(record, spec);
  Json text = reader.read();
  for (const char* name : kTexts) {
    if (reader.leaves(name)) unused.insert(name);
  }
  return text;
}

Document bytes_document(const Json& text, int64_t vocab_size, const std::string& where) {
  if (text.contains("messages")) {
    throw InputError(
        "{}: messages need a tokenizer with a chat template; name a model that has one, "
        "or a tokenizer",
        where);
  }
  if (vocab_size <= kEndOfText) {
    throw InputError(
        "{}: text needs a vocabulary of at least {} (bytes and an end mark), and the "
        "model has {}; raise vocab_size or give input_ids",
        where, kEndOfText + 1, vocab_size);
  }
  const std::string prompt = text["prompt"];
  Document document;
  for (const unsigned char byte : prompt + text["completion"].get<std::string>())
    document.input_ids.push_back(byte);
  document.input_ids.push_back(kEndOfText);
  document.labels = document.input_ids;
  std::fill_n(document.labels.begin(), prompt.size(), kIgnoredLabel);
  return document;
}

}  // namespace twinstep
