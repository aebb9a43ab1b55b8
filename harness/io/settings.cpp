#include "harness/io/settings.h"

#include "harness/io/errors.h"
#include "harness/io/spelling.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

namespace twinstep {
namespace {

constexpr size_t kSlipDistance = 2;

}  // namespace

Settings::Settings(Json table, std::string file, Origins origins)
    : table_(std::move(table)),
      source_(std::make_shared<Source>(Source{std::move(file), std::move(origins), {}})) {
  if (!table_.is_object()) {
    throw InputError("{}: holds {}; it must be an object, {{...}}", source_->file,
                     abbreviated(table_));
  }
}

Json Settings::raw(const std::string& key) {
  source_->known.insert(prefix_ + key);
  return table_.value(key, Json());
}

std::optional<bool> Settings::boolean(const std::string& key) {
  const Json value = raw(key);
  if (value.is_null()) return std::nullopt;
  if (!value.is_boolean()) expect(key, "true or false");
  return value.get<bool>();
}

std::optional<int64_t> Settings::integer(const std::string& key, int64_t low, int64_t high) {
  const Json value = raw(key);
  if (value.is_null()) return std::nullopt;
  // long double holds every 64-bit integer, and every double such as 1e3, exactly.
  const long double number = value.is_number() ? value.get<long double>() : NAN;
  if (!(number >= low && number <= high) || number != std::floor(number)) {
    expect(key, fmt::format("a whole number from {} to {}", low, high));
  }
  return static_cast<int64_t>(number);
}

std::optional<double> Settings::number(const std::string& key, const Range& range) {
  const Json value = raw(key);
  if (value.is_null()) return std::nullopt;
  const double number = value.is_number() ? value.get<double>() : NAN;
  const bool above = range.low_included ? number >= range.low : number > range.low;
  const bool below = range.high_included ? number <= range.high : number < range.high;
  if (!above || !below) expect(key, fmt::format("a finite number {}", range.description));
  return number;
}

std::optional<std::string> Settings::text(const std::string& key) {
  const Json value = raw(key);
  if (value.is_null()) return std::nullopt;
  if (!value.is_string()) expect(key, "a string, in quotes");
  return value.get<std::string>();
}

std::vector<std::string> Settings::texts(const std::string& key) {
  const Json value = raw(key);
  if (value.is_null()) return {};
  if (!value.is_array() || !std::ranges::all_of(value, &Json::is_string)) {
    expect(key, R"(an array of strings, such as ["*.bias"])");
  }
  return value.get<std::vector<std::string>>();
}

Settings Settings::array(const std::string& key) {
  const Json value = raw(key);
  if (!value.is_null() && !value.is_array()) expect(key, "an array");
  Json numbered = Json::object();
  for (const Json& element : value) numbered[std::to_string(numbered.size() + 1)] = element;
  return child(key, std::move(numbered));
}

Settings Settings::table(const std::string& key) {
  const Json value = raw(key);
  if (!value.is_null() && !value.is_object()) expect(key, "a table of keys and values");
  return child(key, value.is_null() ? Json::object() : value);
}

Settings Settings::child(const std::string& key, Json table) const {
  Settings child = *this;
  child.table_ = std::move(table);
  child.prefix_ = prefix_ + key + ".";
  return child;
}

Settings Settings::over(const Json& base, const std::string& base_file) const {
  Settings merged = *this;
  for (const auto& [key, value] : base.items()) {
    if (merged.table_.emplace(key, Json(value)).second) source_->origins[prefix_ + key] = base_file;
  }
  return merged;
}

std::optional<size_t> Settings::choice_index(const std::string& key,
                                             std::span<const std::string_view> names) {
  const Json value = raw(key);
  if (value.is_null()) return std::nullopt;
  const auto found = std::ranges::find(names, value.is_string() ? normalized(value) : "");
  if (found == names.end()) expect(key, fmt::format("one of {}", fmt::join(names, ", ")));
  return found - names.begin();
}

std::vector<std::string> Settings::unknown_keys() const {
  std::vector<std::string> unknown;
  for (const auto& [key, value] : table_.items()) {
    if (!source_->known.contains(prefix_ + key)) unknown.push_back(key);
  }
  return unknown;
}

// Returns the edit distance too. The right name in the wrong table counts as a distance of 1.
std::pair<size_t, std::string> Settings::nearest_known_key(const std::string& key) const {
  const std::string word = normalized(key);
  std::pair<size_t, std::string> nearest{SIZE_MAX, ""};
  for (const std::string& known : source_->known) {
    const size_t dot = known.rfind('.') + 1;
    const std::string name = known.substr(dot);
    size_t distance = edit_distance(word, name);
    if (known.substr(0, dot) != prefix_) {
      distance = distance == 0 ? 1 : SIZE_MAX;
    } else if (name.find(word) != std::string::npos || word.starts_with(name)) {
      distance = std::min(distance, kSlipDistance);
    }
    nearest = std::min(nearest, {distance, known});
  }
  return nearest;
}

bool Settings::resembles_known_key(const std::string& key) const {
  return nearest_known_key(key).first <= kSlipDistance;
}

void Settings::refuse_unknown_keys() const {
  const std::vector<std::string> unknown = unknown_keys();
  if (unknown.empty()) return;
  const std::string& key = unknown.front();
  if (resembles_known_key(key)) {
    fail(key, fmt::format("is not a known key; did you mean {}?", nearest_known_key(key).second));
  }
  std::vector<std::string> here;
  for (const std::string& known : source_->known) {
    if (known.substr(0, known.rfind('.') + 1) == prefix_)
      here.push_back(known.substr(prefix_.size()));
  }
  fail(key, fmt::format("is not a known key; the nearest is {}. The keys here are {}",
                        nearest_known_key(key).second, fmt::join(here, ", ")));
}

std::string Settings::origin_of(const std::string& key) const {
  // A key with no origin of its own takes that of the nearest table around it.
  for (std::string dotted = prefix_ + key;; dotted.resize(dotted.rfind('.'))) {
    if (const auto found = source_->origins.find(dotted); found != source_->origins.end()) {
      return found->second;
    }
    if (dotted.find('.') == std::string::npos) return source_->file;
  }
}

std::string Settings::locate(const std::string& key) const {
  return fmt::format("{}: {}{}", origin_of(key), prefix_, key);
}

bool Settings::set_on_command_line(const std::string& key) const {
  return origin_of(key).ends_with("--set");
}

void Settings::fail(const std::string& key, const std::string& problem) const {
  throw InputError("{} {}", locate(key), problem);
}

void Settings::expect(const std::string& key, const std::string& expected) const {
  const Json value = table_.value(key, Json());
  fail(key, fmt::format("is {}; it must be {}", value.is_null() ? "missing" : abbreviated(value),
                        expected));
}

}  // namespace twinstep
