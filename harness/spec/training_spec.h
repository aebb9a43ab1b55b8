#pragma once

#include "harness/io/enum_names.h"
#include "harness/spec/flop_count.h"
#include "harness/spec/model_spec.h"
#include "harness/spec/objective_spec.h"
#include "harness/spec/optimizer_spec.h"
#include "harness/spec/precision.h"

#include <cstdint>

namespace twinstep {

/// `emulated` runs the CUDA kernels on the host, for tests.
enum class Device : uint8_t { cpu, cuda, emulated };
constexpr auto names_of(Device) { return names("cpu", "cuda", "emulated"); }

enum class MatmulLibrary : uint8_t { automatic, highway, onednn, libtorch };
constexpr auto names_of(MatmulLibrary) { return names("auto", "highway", "onednn", "libtorch"); }

struct BatchSpec {
  int64_t documents = 16;             // per optimizer step, over all ranks
  int64_t micro_batch_tokens = 1024;  // per rank and micro-batch
  bool packing = true;
  bool share_prefixes = true;  // tokens that begin several packed documents are computed once

  bool packs_trees() const { return packing && share_prefixes; }
};

/// Dynamic loss scaling, in fp16 only.
struct LossScaleSpec {
  double initial = 65536;
  int64_t growth_interval = 2000;  // updates without an overflow, after which it is doubled
};

struct ZeroSpec {
  int ranks = 1;
  int stage = 0;
  bool offload = false;
  bool late_copies = false;  // on the CPU: offload's queues run only when they are waited for
  bool overlap = true;       // an offloaded update runs beside the next forward pass

  bool overlaps_update() const { return offload && overlap; }
};

/// All that a trainer needs besides its documents and first weights.
struct TrainingSpec {
  int64_t seed = 1;
  int64_t steps = 4;
  Precision precision = Precision::fp32;
  Device device = Device::cpu;
  MatmulLibrary matmul = MatmulLibrary::automatic;
  bool fused_kernels = true;    // else LibTorch calls
  bool fused_optimizer = true;  // likewise
  bool deterministic = false;   // on a GPU, attention's backward too gives the same bits every time
  bool recompute = false;
  bool shuffle = false;
  ModelSpec model;
  BatchSpec batch;
  ObjectiveSpec objective;
  LossScaleSpec loss_scale;
  OptimizerSpec optimizer;
  ZeroSpec zero;
  FlopCount earlier_flops;  // where the total of `needed` starts

  /// Whether a second run ends on the same bits.
  bool repeats() const { return device != Device::cuda || deterministic; }
};

}  // namespace twinstep
