#pragma once

// What each of our GPU kernels is launched with. nvcc reads this, so it has nothing of LibTorch.
// `Kernels` has their contracts. No launch is empty.

#include "optimized/backend/step_math.h"
#include "optimized/backend/surrogate.h"

#include <cstdint>
#include <variant>

namespace twinstep::optimized::gpu {

/// The working precision of a launch.
enum class Type : uint8_t { fp32, bf16, fp16 };

/// 16-bit numbers, as their bits.
struct Bf16 {
  uint16_t bits;
};
struct Fp16 {
  uint16_t bits;
};

/// x * y blocks, each of whole warps.
struct Grid {
  int x;
  int y;
  int threads;
};

/// A matrix whose rows are contiguous. `data` is null where there is none.
struct Rows {
  void* data = nullptr;
  int64_t stride = 0;  // in elements
};

/// What the blocks of a launch need to add up their sums; see sum_over_blocks.
struct SumScratch {
  static constexpr int64_t kFloats = 2 << 20;
  static constexpr int64_t kCounters = 4096;

  float* partial_sums;
  unsigned* arrivals;  // zero between launches
};

// A block holds a row in its registers, of which a LayerNorm needs more.
constexpr int kWidestRmsNorm = 8192;
constexpr int kWidestLayerNorm = 6144;
constexpr int kWidestHead = 480;   // a warp holds a head
constexpr int kStepChunk = 32768;  // the elements that a block of the optimizer takes

struct LookUp {
  Type type;
  int rows;
  int width;
  Rows table;
  const int64_t* indices;
  float scale;
  bool accumulate;
  Rows out;  // fp32
};

struct AddRows {
  int count;  // of `order`
  int width;
  Rows table;  // fp32, as `terms` is
  const int64_t* indices;
  const int64_t* order;
  Rows terms;
  float scale;
};

struct ColumnSums {
  Type type;
  int rows;
  int width;
  Rows terms;
  float* sums;
  SumScratch scratch;
};

struct NormRows {
  Type type;
  bool wide_input;  // `input` is fp32, and else of `type`
  int rows;
  int width;
  Rows input;
  float* statistics;  // [rows, 2]
  const void* gain;
  const void* bias;
  float gain_offset;
  float eps;
};

struct NormForward {
  NormRows norm;
  Rows stream;  // fp32. If there is one, the input is first made as stream + branch
  Rows branch;
  Rows out;
};

struct NormBackward {
  NormRows norm;
  Rows d_out;
  Rows d_input;  // fp32
  bool accumulate;
  Rows d_input_rounded;
  float* d_gain;
  float* d_bias;
  SumScratch scratch;
};

/// The queries, the keys or the values.
struct HeadGroup {
  int heads;
  bool turns;
  Rows from;
  Rows to;  // may be `from`
  // With a norm:
  const void* gain;
  Rows unnormed;
  float* statistics;  // [rows, heads, 2]
  float* d_gain;
};

struct PrepareHeads {
  Type type;
  bool backward;
  int rows;
  int head_dim;
  int rotary_width;
  const float* cos_sin;  // [rows, rotary_width]
  float gain_offset;
  float eps;
  int group_count;
  HeadGroup groups[3];
  SumScratch scratch;
};

struct Activate {
  Type type;
  bool gelu;  // else SiLU
  bool gated;
  int rows;
  int width;
  Rows input;
  Rows d_out;   // in backward only
  Rows result;  // the output, or the input's gradient
};

struct CrossEntropy {
  Type type;
  int rows;
  int width;
  Rows logits;
  const int64_t* targets;
  const float* weights;
  const Rollout* rollouts;  // or null; with them the loss is the policy gradient's
  RatioBounds bounds;
  float smoothing;
  float z_loss;
  float* losses;
  Rows d_logits;  // may be `logits`
};

/// A pass of the optimizer, with a block for each chunk.
struct StepPass {
  Pass pass;
  Type type;
  int count;
  const StepSlice* chunks;
  StepCoefficients coefficients;
  SquaredNorms* chunk_sums;
  // For `apply`: chunk i's step size follows from norms[tensor_of_chunk[i]]. Without `norms` it is
  // the chunk's own.
  const SquaredNorms* norms;
  const int* tensor_of_chunk;
  TrustRule trust;
};

/// sums[i] = the sum of chunk_sums[bounds[i], bounds[i + 1])
struct SumChunks {
  int count;
  const int* bounds;
  const SquaredNorms* chunk_sums;
  SquaredNorms* sums;
};

using Launch = std::variant<LookUp, AddRows, ColumnSums, NormForward, NormBackward, PrepareHeads,
                            Activate, CrossEntropy, StepPass, SumChunks>;

}  // namespace twinstep::optimized::gpu
