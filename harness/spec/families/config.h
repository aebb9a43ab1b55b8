#pragma once

#include "harness/io/settings.h"

namespace twinstep {

enum class ConfigUse : uint8_t {
  train,  // every value must be implemented
  count,  // values that change no shape, such as the activation, are let through
};

// Limits that keep every product of sizes within 64 bits.
inline constexpr int64_t kMaxWidth = 1 << 20;
inline constexpr int64_t kMaxTableRows = 1 << 26;
inline constexpr int64_t kMaxLayers = 1 << 12;
inline constexpr int64_t kMaxExperts = 1 << 12;

/// A config.json while a family reads it. Each read checks the value, falls back on the default,
/// and notes the result in `resolved`, so that a family needs no code to write its config.
class Config {
 public:
  Config(Settings& settings, ConfigUse use, std::vector<std::string>& notices)
      : settings(settings), use(use), notices(notices) {}

  int64_t size(const std::string& key, int64_t fallback, int64_t limit = kMaxWidth);
  /// For a size that has two names.
  int64_t size(const std::string& key, const std::string& alias, int64_t fallback, int64_t limit);
  /// Here a null means "none", and only a missing key means the default.
  std::optional<int64_t> size_or_none(const std::string& key, std::optional<int64_t> fallback);
  double positive(const std::string& key, double fallback);
  bool flag(const std::string& key, bool fallback);

  /// Refuses to train with any value of `key` but those that are `implemented`.
  void require(const std::string& key, const std::vector<Json>& implemented) const {
    require(settings, key, implemented);
  }
  void require(Settings& table, const std::string& key, const std::vector<Json>& implemented) const;
  /// For keys that transformers' model of this family does not read.
  void ignore(std::initializer_list<const char*> keys);
  /// Neither trainer has dropout. A rate above 0 gets a notice.
  void turn_dropout_off(std::initializer_list<const char*> keys, double fallback = 0);

  Settings& settings;
  const ConfigUse use;
  std::vector<std::string>& notices;
  Json resolved = Json::object();
};

}  // namespace twinstep
