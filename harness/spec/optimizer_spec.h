#pragma once

#include "harness/io/enum_names.h"

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace twinstep {

enum class Algorithm : uint8_t { lamb, adamw };
constexpr auto names_of(Algorithm) { return names("lamb", "adamw"); }

enum class LambVariant : uint8_t { optax, apex, colossalai, deepspeed };
constexpr auto names_of(LambVariant) { return names("optax", "apex", "colossalai", "deepspeed"); }

enum class Schedule : uint8_t { constant, linear, cosine };
constexpr auto names_of(Schedule) { return names("constant", "linear", "cosine"); }

struct OptimizerSpec {
  Algorithm algorithm = Algorithm::lamb;
  LambVariant variant = LambVariant::optax;
  double lr = 1e-3;
  Schedule schedule = Schedule::constant;
  int64_t warmup_steps = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-6;
  double weight_decay = 0;
  std::vector<std::string> no_decay;  // globs on whole parameter names
  std::optional<double> clip_norm;

  /// `weight_decay`, or zero where a glob of `no_decay` matches.
  double decay_of(const std::string& parameter) const;
  /// The names of the tensors that the algorithm keeps for each parameter. They start at zero, and
  /// checkpoints and traces store them as SLOT/PARAMETER.
  std::vector<std::string> slots() const;
};

}  // namespace twinstep
