#include "harness/spec/families/config.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace twinstep {

int64_t Config::size(const std::string& key, int64_t fallback, int64_t limit) {
  return resolved[key] = settings.integer(key, 1, limit).value_or(fallback);
}

int64_t Config::size(const std::string& key, const std::string& alias, int64_t fallback,
                     int64_t limit) {
  const auto by_alias = settings.integer(alias, 1, limit);
  const int64_t value = size(key, by_alias.value_or(fallback), limit);
  if (by_alias && by_alias != value) {
    settings.fail(alias, fmt::format("is another name for {}, which differs; set only one", key));
  }
  return value;
}

std::optional<int64_t> Config::size_or_none(const std::string& key,
                                            std::optional<int64_t> fallback) {
  std::optional<int64_t> value = settings.integer(key, 1, kMaxTableRows);
  if (!settings.json().contains(key)) value = fallback;
  resolved[key] = value ? Json(*value) : Json();
  return value;
}

double Config::positive(const std::string& key, double fallback) {
  return resolved[key] = settings.number(key, kPositive).value_or(fallback);
}

bool Config::flag(const std::string& key, bool fallback) {
  const bool value = settings.boolean(key).value_or(fallback);
  resolved[key] = value;
  return value;
}

void Config::require(Settings& table, const std::string& key,
                     const std::vector<Json>& implemented) const {
  const Json value = table.raw(key);
  if (use == ConfigUse::count || value.is_null()) return;
  if (std::ranges::find(implemented, value) != implemented.end()) return;
  std::vector<std::string> choices(implemented.size());
  std::ranges::transform(implemented, choices.begin(), abbreviated);
  table.fail(key, fmt::format("is {}, which is not implemented; only {} is", abbreviated(value),
                              fmt::join(choices, " or ")));
}

void Config::ignore(std::initializer_list<const char*> keys) {
  for (const char* key : keys) settings.raw(key);
}

void Config::turn_dropout_off(std::initializer_list<const char*> keys, double fallback) {
  std::vector<std::string> asked;
  for (const char* key : keys) {
    const double rate = settings.number(key, kNotNegative).value_or(fallback);
    if (rate > 0) asked.push_back(fmt::format("{} = {}", key, rate));
    if (fallback > 0) resolved[key] = 0.0;
  }
  if (asked.empty() || use == ConfigUse::count) return;
  notices.push_back(fmt::format("dropout is off on both sides, although the model has {}",
                                fmt::join(asked, ", ")));
}

}  // namespace twinstep
