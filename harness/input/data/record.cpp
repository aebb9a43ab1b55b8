#include "harness/input/data/record.h"

#include "harness/io/errors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>

namespace twinstep {
namespace {

constexpr size_t kNamesListed = 24;
constexpr std::array kWeights{"loss_weight", "loss_weights"};
constexpr std::array kDocumentIds{"segment_ids", "document_ids"};
constexpr std::array kOtherUnsupported{"shift_labels", "cu_seqlens"};
constexpr std::array kAnswerLabels{"label", "kto_tag"};

// A table's cells are text, and a spreadsheet writes FALSE in its user's language.
bool marks_bad_answer(const Json& label) {
  if (label.is_boolean()) return !label.get<bool>();
  if (label.is_number()) return label <= 0;
  if (!label.is_string()) return false;
  std::string text = lower_case(label);
  std::erase(text, ' ');
  std::ranges::replace(text, ',', '.');
  static const std::set<std::string> words{"false", "f",        "no",          "n",
                                           "bad",   "rejected", "undesirable", "falsch",
                                           "faux",  "falso",    "onwaar"};
  const std::string_view digits = text;
  double number = 1;
  const bool is_number = std::from_chars(digits.begin(), digits.end(), number).ptr == digits.end();
  return is_number ? number <= 0 : words.contains(text);
}

}  // namespace

std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

Json decoded(const Json& value, const std::string& where) {
  if (!value.is_string()) return value;
  const auto& text = value.get_ref<const std::string&>();
  return text.starts_with('[') || text.starts_with('{') ? parse_json(text, where) : value;
}

std::set<std::string> known_fields(const DataSpec& spec) {
  std::set<std::string> known{"input_ids", "labels", "attention_mask", "functions"};
  known.insert({lower_case(spec.prompt_field), lower_case(spec.completion_field)});
  const auto add = [&](const auto& names) { known.insert(names.begin(), names.end()); };
  add(kTargetMasks);
  add(kBoundaries);
  add(kWeights);
  add(kDocumentIds);
  add(kOtherUnsupported);
  add(kTexts);
  add(kTemplateArguments);
  add(kMedia);
  add(kAnswerLabels);
  if (spec.rollouts) add(kRolloutFields);
  for (const std::string& name : spec.ignore_fields) known.erase(lower_case(name));
  return known;
}

Record::Record(std::string_view text, const std::set<std::string>& known, std::string where)
    : where(std::move(where)) {
  fields = parse_json_fields(text, this->where, [&](const std::string& name) {
    if (known.contains(lower_case(name))) return true;
    if (other_names.size() < kNamesListed) other_names.push_back(name);
    return false;
  });
  if (fields.is_object()) return;
  throw InputError("{}: holds {}; a record must be one JSON object, {{...}}", this->where,
                   abbreviated(fields));
}

const Json& Record::operator[](std::string_view name) const {
  static const Json absent;
  const Json* found = &absent;
  int spellings = 0;
  for (const auto& [key, value] : fields.get_ref<const Json::object_t&>()) {
    if (key.size() != name.size()) continue;
    if (key == name) return value;
    if (lower_case(key) == lower_case(std::string(name))) {
      found = &value;
      ++spellings;
    }
  }
  if (spellings < 2) return *found;
  throw InputError("{}: two fields are called {}, in some letter case; rename one", where, name);
}

bool Record::filled(std::string_view name) const {
  const Json& value = (*this)[name];
  if (!value.is_string()) return !value.empty();
  const auto& text = value.get_ref<const std::string&>();
  return !text.empty() && text != "[]";
}

std::string Record::text(const std::string& name) const {
  const Json& value = (*this)[name];
  if (value.is_string()) return value;
  throw InputError("{}: {} is {}; it must be a string", where, name, abbreviated(value));
}

Json Record::structure(const std::string& name) const {
  const Json& value = (*this)[name];
  return value == "" ? Json() : decoded(value, where + ": " + name);
}

std::string Record::field_names() const {
  std::vector<std::string> names;
  for (const auto& [name, value] : fields.items()) {
    names.push_back(value.is_null() ? name + " (null)" : name);
  }
  names.insert(names.end(), other_names.begin(), other_names.end());
  if (other_names.size() == kNamesListed) names.emplace_back("...");
  return names.empty() ? "no fields" : fmt::format("{}", fmt::join(names, ", "));
}

void Record::refuse_any(std::span<const char* const> names, std::string_view reason) const {
  for (const char* name : names) {
    if (filled(name)) refuse(name, reason);
  }
}

void Record::require_supported() const {
  refuse_any(kOtherUnsupported, "is not supported");
  const auto is_one = [](const Json& each) { return each == 1 || each == "1" || each == "1.0"; };
  for (const char* name : kWeights) {
    if (!filled(name)) continue;
    const Json weights = structure(name);
    if (!std::all_of(weights.begin(), weights.end(), is_one))
      refuse(name, "is not 1, and weights are not supported");
  }
  for (const char* name : kDocumentIds) {
    if (!filled(name) || !has("input_ids")) continue;
    const Json ids = structure(name);
    if (std::adjacent_find(ids.begin(), ids.end(), std::not_equal_to()) != ids.end())
      refuse(name, "divides the record, which only seq_lengths or position_ids can");
  }
}

void Record::require_good_answer() const {
  for (const char* name : kAnswerLabels) {
    const Json& label = (*this)[name];
    if (marks_bad_answer(label))
      refuse(name, fmt::format("is {}, which marks a bad answer", abbreviated(label)));
  }
}

void Record::refuse(const std::string& name, std::string_view reason) const {
  throw InputError("{}: {} {}; change the record, or set the field aside with data.ignore_fields",
                   where, name, reason);
}

}  // namespace twinstep
