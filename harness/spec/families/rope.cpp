#include "harness/spec/families/rope.h"

#include <fmt/format.h>

#include <algorithm>

namespace twinstep {
namespace {

constexpr const char* kOriginalPositions = "original_max_position_embeddings";
constexpr const char* kPartialFactor = "partial_rotary_factor";
constexpr Range kFraction{0, 1, false, true, "above 0 and at most 1"};

double needed_number(Settings& table, const char* key) {
  const auto value = table.number(key, kPositive);
  if (!value) table.expect(key, "a number above 0");
  return *value;
}

// The value of a key that may stand beside the tables or in any of them.
std::optional<double> number_anywhere(Config& config, RopeKeys& keys, const std::string& outer_key,
                                      const char* key, const Range& range) {
  std::optional<double> value = config.settings.number(outer_key, range);
  for (Settings& table : keys.tables) {
    const auto own = table.number(key, range);
    if (own && value && own != value) {
      table.fail(key, fmt::format("differs from {}; set only one", outer_key));
    }
    if (own) value = own;
  }
  return value;
}

RopeScaling scaling_in(Settings& table, const Config& config, const RopeKeys& keys) {
  for (const char* key : {"rope_type", "type"}) config.require(table, key, keys.scalings);
  const Json type = table.raw(table.raw("rope_type").is_null() ? "type" : "rope_type");
  constexpr auto kNames = names_of(RopeScaling{});
  const auto* name = std::ranges::find(kNames, type.is_string() ? type.get<std::string>() : "");
  const bool implemented = name != kNames.end() && std::ranges::count(keys.scalings, type) > 0;
  return implemented ? static_cast<RopeScaling>(name - kNames.begin()) : RopeScaling::none;
}

void read_llama3(Settings& table, RopeSpec& rope) {
  rope.factor = needed_number(table, "factor");
  rope.slow_turns = needed_number(table, "low_freq_factor");
  rope.fast_turns = needed_number(table, "high_freq_factor");
  if (rope.fast_turns <= rope.slow_turns) table.expect("high_freq_factor", "above low_freq_factor");
}

// Peng et al. 2023. The amplitude makes up for the flatter softmax of a longer document.
void read_yarn(Settings& table, RopeSpec& rope) {
  rope.factor = needed_number(table, "factor");
  rope.slow_turns = table.number("beta_slow", kPositive).value_or(1);
  rope.fast_turns = table.number("beta_fast", kPositive).value_or(32);
  if (rope.fast_turns < rope.slow_turns) table.expect("beta_fast", "at least beta_slow");
  if (rope.theta <= 1) table.fail("rope_type", "is \"yarn\", which needs a rope_theta above 1");
  rope.whole_pairs = table.boolean("truncate").value_or(true);

  const auto growth = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(rope.factor, 1.0));
  };
  const double above = table.number("mscale", kNotNegative).value_or(0);
  const double below = table.number("mscale_all_dim", kNotNegative).value_or(0);
  rope.amplitude =
      table.number("attention_factor", kPositive)
          .value_or(above > 0 && below > 0 ? growth(above) / growth(below) : growth(1));
}

// Only the short factors, which hold up to the original positions.
void read_longrope(Settings& table, int64_t max_positions, RopeSpec& rope) {
  table.raw("long_factor");
  Settings factors = table.array("short_factor");
  if (std::ssize(factors.json()) != rope.width / 2) {
    table.expect("short_factor", fmt::format("{} numbers, one for each pair", rope.width / 2));
  }
  for (int64_t pair = 1; pair <= rope.width / 2; ++pair) {
    rope.pair_factors.push_back(needed_number(factors, std::to_string(pair).c_str()));
  }
  const auto original = static_cast<double>(rope.original_positions);
  const double stretch =
      table.number("factor", kPositive).value_or(static_cast<double>(max_positions) / original);
  rope.amplitude =
      table.number("attention_factor", kPositive)
          .value_or(stretch <= 1 ? 1 : std::sqrt(1 + std::log(stretch) / std::log(original)));
}

// The table as transformers 4 and 5 both read it, with its keys in a fixed order.
Json resolved_scaling(const Settings& table, const RopeSpec& rope) {
  std::map<std::string, Json> keys{{"rope_type", name_of(rope.scaling)}};
  for (const auto& [key, value] : table.json().items()) {
    const bool elsewhere = key.ends_with("type") || key == "rope_theta" || key == kPartialFactor;
    if (!elsewhere && !value.is_null()) keys[key] = value;
  }
  if (rope.scaling != RopeScaling::linear) keys[kOriginalPositions] = rope.original_positions;
  return keys;
}

}  // namespace

std::vector<Settings> usual_rope_tables(Config& config) {
  return {config.settings.table("rope_scaling"), config.settings.table("rope_parameters")};
}

RopeSpec read_rope(Config& config, RopeKeys keys, int64_t head_dim, int64_t max_positions) {
  RopeSpec plain;
  plain.theta = config.resolved[keys.theta] =
      number_anywhere(config, keys, keys.theta, "rope_theta", kPositive)
          .value_or(keys.default_theta);
  const double share =
      number_anywhere(config, keys, kPartialFactor, kPartialFactor, kFraction).value_or(1);
  if (keys.partial) {
    config.resolved[kPartialFactor] = share;
  } else {
    config.require(kPartialFactor, {1});
    for (Settings& table : keys.tables) config.require(table, kPartialFactor, {1});
  }
  plain.width =
      keys.partial ? static_cast<int64_t>(static_cast<double>(head_dim) * share) : head_dim;
  if (plain.width % 2 != 0 || plain.width == 0) {
    config.settings.fail(
        plain.width == head_dim ? "head_dim" : kPartialFactor,
        fmt::format("comes to {} elements; rotary positions need it even and above 0",
                    plain.width));
  }

  RopeSpec chosen = plain;
  for (Settings& table : keys.tables) {
    RopeSpec rope = plain;
    rope.scaling = scaling_in(table, config, keys);
    if (rope.scaling == RopeScaling::linear) {
      rope.factor = needed_number(table, "factor");
    } else if (rope.scaling != RopeScaling::none) {
      rope.original_positions = keys.original_positions.value_or(
          table.integer(kOriginalPositions, 1, kMaxTableRows).value_or(max_positions));
    }
    if (rope.scaling == RopeScaling::llama3) read_llama3(table, rope);
    if (rope.scaling == RopeScaling::yarn) read_yarn(table, rope);
    if (rope.scaling == RopeScaling::longrope) read_longrope(table, max_positions, rope);
    for (const std::string& key : table.unknown_keys()) config.require(table, key, {nullptr});

    if (rope == plain || rope == chosen) continue;
    if (chosen != plain) table.fail("rope_type", "differs from rope_scaling; set only one of them");
    config.resolved["rope_scaling"] = resolved_scaling(table, rope);
    chosen = rope;
  }
  return chosen;
}

}  // namespace twinstep
