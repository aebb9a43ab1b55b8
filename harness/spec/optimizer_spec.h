#pragma once

#include "harness/io/enum_names.h"

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace twinstep {

/// The optimized trainer has the first two. `adam` adds the decay to the gradient, as `sgd` does.
enum class Algorithm : uint8_t { lamb, adamw, adam, sgd, muon, adafactor };
constexpr auto names_of(Algorithm) {
  return names("lamb", "adamw", "adam", "sgd", "muon", "adafactor");
}

enum class LambVariant : uint8_t { optax, apex, colossalai, deepspeed };
constexpr auto names_of(LambVariant) { return names("optax", "apex", "colossalai", "deepspeed"); }

enum class Schedule : uint8_t { constant, linear, cosine };
constexpr auto names_of(Schedule) { return names("constant", "linear", "cosine"); }

/// Of SGD and Muon.
struct MomentumSpec {
  double factor = 0;
  double dampening = 0;  // SGD only
  bool nesterov = false;
};

/// How Muon's rate depends on the shape of a matrix. The names are PyTorch's.
enum class MuonRate : uint8_t { original, match_rms_adamw, spectral_unclamped };
constexpr auto names_of(MuonRate) {
  return names("original", "match_rms_adamw", "spectral_unclamped");
}

struct MuonSpec {
  int64_t iterations = 5;  // of Newton-Schulz
  std::array<double, 3> coefficients{3.4445, -4.775, 2.0315};
  MuonRate rate = MuonRate::original;
};

struct AdafactorSpec {
  double beta2_decay = -0.8;
  double largest_rms = 1;  // of an update, before the rate
  /// PyTorch's steps are relative to the weights' RMS, or to this if that is less. Those of
  /// transformers' Trainer are not relative.
  std::optional<double> least_weight_rms;
};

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
  MomentumSpec momentum;
  MuonSpec muon;
  AdafactorSpec adafactor;

  /// `weight_decay`, or zero where a glob of `no_decay` matches.
  double decay_of(const std::string& parameter) const;
  /// The names of the tensors that the algorithm keeps for a parameter of that many dimensions.
  /// They start at zero, and checkpoints and traces store them as SLOT/PARAMETER.
  std::vector<std::string> slots(size_t dimensions = 1) const;
};

inline constexpr std::array kAllSlots{"m", "v", "v_row", "v_col"};

/// A slot has its parameter's shape, but Adafactor's factors have a mean in place of a dimension.
std::vector<int64_t> slot_shape(const std::string& slot, std::vector<int64_t> parameter_shape);

}  // namespace twinstep
