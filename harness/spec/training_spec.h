#pragma once

#include "harness/io/enum_names.h"
#include "harness/spec/flop_count.h"
#include "harness/spec/model_spec.h"
#include "harness/spec/precision.h"

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace twinstep {

enum class Device : uint8_t { cpu, cuda };
constexpr auto names_of(Device) { return names("cpu", "cuda"); }

enum class MatmulLibrary : uint8_t { automatic, highway, onednn, libtorch };
constexpr auto names_of(MatmulLibrary) { return names("auto", "highway", "onednn", "libtorch"); }

enum class Weighting : uint8_t {
  token,     // the mean over all targets
  sequence,  // the mean, over the documents that have a target, of each one's mean
};
constexpr auto names_of(Weighting) { return names("token", "sequence"); }

enum class Algorithm : uint8_t { lamb, adamw };
constexpr auto names_of(Algorithm) { return names("lamb", "adamw"); }

enum class LambVariant : uint8_t { optax, apex, colossalai, deepspeed };
constexpr auto names_of(LambVariant) { return names("optax", "apex", "colossalai", "deepspeed"); }

enum class Schedule : uint8_t { constant, linear, cosine };
constexpr auto names_of(Schedule) { return names("constant", "linear", "cosine"); }

struct BatchSpec {
  int64_t documents = 16;             // per optimizer step, over all ranks
  int64_t micro_batch_tokens = 1024;  // per rank and micro-batch
  bool packing = true;
};

struct LossSpec {
  Weighting weighting = Weighting::token;
  double initial_scale = 65536;  // fp16 only
  int64_t growth_interval = 2000;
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

  /// `weight_decay`, or zero where a glob of `no_decay` matches.
  double decay_of(const std::string& parameter) const;
};

bool glob_matches(const std::string& glob, const std::string& name);

struct ZeroSpec {
  int ranks = 1;
  int stage = 0;
  bool offload = false;
  bool late_copies = false;  // on the CPU: offload's copies run only when they are waited for
};

/// All that a trainer needs besides its documents and first weights.
struct TrainingSpec {
  int64_t seed = 1;
  int64_t steps = 4;
  Precision precision = Precision::fp32;
  Device device = Device::cpu;
  MatmulLibrary matmul = MatmulLibrary::automatic;
  bool fused_kernels = true;    // on the CPU; else LibTorch calls
  bool fused_optimizer = true;  // likewise
  bool recompute = false;
  bool shuffle = false;
  ModelSpec model;
  BatchSpec batch;
  LossSpec loss;
  OptimizerSpec optimizer;
  ZeroSpec zero;
  FlopCount earlier_flops;  // where the total of `needed` starts
};

}  // namespace twinstep
