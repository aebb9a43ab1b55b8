#pragma once

#include "harness/io/json.h"

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>

namespace twinstep {

/// The values that a number may have.
struct Range {
  double low;
  double high;
  bool low_included;
  bool high_included;
  const char* description;
};
inline constexpr Range kPositive{0, 1e30, false, true, "above 0"};
inline constexpr Range kNotNegative{0, 1e30, true, true, "of at least 0"};
inline constexpr Range kBelowOne{0, 1, true, false, "of at least 0 and below 1"};

/// A table of a user's settings, from TOML or JSON. Every read checks the type and range, and every
/// InputError says where the value came from. A null counts as unset.
class Settings {
 public:
  /// Where each dotted key was set, such as "a.toml:12" or "--set". Others are blamed on `file`.
  using Origins = std::map<std::string, std::string>;

  Settings(Json table, std::string file, Origins origins = {});

  const Json& json() const { return table_; }
  /// The value as it stands, or null. Makes `key` a known key, as all reads do.
  Json raw(const std::string& key);

  std::optional<bool> boolean(const std::string& key);
  std::optional<int64_t> integer(const std::string& key, int64_t low, int64_t high);
  std::optional<double> number(const std::string& key, const Range& range);
  std::optional<std::string> text(const std::string& key);
  std::vector<std::string> texts(const std::string& key);
  /// An array, as a table whose keys are "1", "2", ...
  Settings array(const std::string& key);
  /// Empty where it is unset.
  Settings table(const std::string& key);

  /// Case does not matter.
  template <typename Enum>
  std::optional<Enum> choice(const std::string& key) {
    const auto index = choice_index(key, names_of(Enum{}));
    return index ? std::optional(static_cast<Enum>(*index)) : std::nullopt;
  }

  /// The keys that were not read.
  std::vector<std::string> unknown_keys() const;
  /// Whether an unknown key looks like a slip for a known one.
  bool resembles_known_key(const std::string& key) const;
  /// Takes a key off that list without reading it.
  void accept(const std::string& key) { table_.erase(key); }
  /// Throws for the first unknown key, and suggests the nearest known key.
  void refuse_unknown_keys() const;

  /// "FILE:LINE: KEY" for messages.
  std::string locate(const std::string& key) const;
  bool set_on_command_line(const std::string& key) const;
  [[noreturn]] void fail(const std::string& key, const std::string& problem) const;
  /// Fails with "is VALUE; it must be `expected`".
  [[noreturn]] void expect(const std::string& key, const std::string& expected) const;

  /// This table with the keys of `base` that it does not set. Those are blamed on `base_file`.
  Settings over(const Json& base, const std::string& base_file) const;

 private:
  struct Source {
    std::string file;
    Origins origins;
    std::set<std::string> known;  // dotted, of all tables
  };

  Settings child(const std::string& key, Json table) const;
  std::pair<size_t, std::string> nearest_known_key(const std::string& key) const;
  std::string origin_of(const std::string& key) const;
  std::optional<size_t> choice_index(const std::string& key,
                                     std::span<const std::string_view> names);

  Json table_;
  std::string prefix_;
  std::shared_ptr<Source> source_;
};

}  // namespace twinstep
