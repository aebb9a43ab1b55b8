#pragma once

#include "optimized/backend/gpu/blas_call.h"
#include "optimized/backend/gpu/kernels/launches.h"
#include "optimized/backend/kernels.h"

namespace twinstep::optimized::gpu {

/// For either of LibTorch's packed attentions, in whose grids they are y or z.
constexpr int64_t kMostDocumentsAtOnce = 65535;

/// The arguments of flash attention over packed documents. It is always causal here, and a
/// document's queries are the last of its keys.
struct FlashCall {
  HeadViews qkv;            // 16-bit, and aligned to 16 bytes
  at::Tensor query_bounds;  // [documents + 1] in int32
  at::Tensor key_bounds;
  int64_t most_queries;  // of one document
  int64_t most_keys;
  double scale;
  int64_t earlier_keys;  // that a query sees; -1 for all
};

struct FlashResult {
  at::Tensor output;  // [rows, heads, head_dim]
  at::Tensor log_sums;
  std::vector<at::Tensor> kept;
};

/// What runs the GPU's kernels: ours, cuBLAS's and LibTorch's. Each call is queued on the compute
/// queue. There are two: a CUDA device, and the test device of emulated/.
class Device {
 public:
  virtual ~Device() = default;

  virtual void launch(const Launch& launch) = 0;

  virtual std::string blas_name() const = 0;
  virtual void gemm(const BlasCall& call) = 0;
  /// out = x @ weight + bias, all of one dtype, with the bias added in the product's epilogue.
  virtual void gemm_with_bias(const at::Tensor& out, const at::Tensor& x, const at::Tensor& weight,
                              const at::Tensor& bias) = 0;

  /// It needs Ampere or later.
  virtual bool has_flash() const = 0;
  virtual FlashResult flash(const FlashCall& call) = 0;
  virtual HeadViews flash_backward(const FlashCall& call, const FlashResult& forward,
                                   const at::Tensor& d_output) = 0;

  /// As TorchKernels::fused_attention, over all documents at once. Undefined where there is none.
  virtual at::Tensor packed_attention(const FlashCall& call) = 0;

  /// Runs `body` with LibTorch held to kernels that give the same bits on every run.
  virtual void deterministically(const std::function<void()>& body) = 0;
};

/// Whether flash attention takes such heads, on a GPU that has it.
constexpr bool flash_takes(at::ScalarType dtype, int64_t head_dim) {
  // From 193 to 224, its backward needs more shared memory than some GPUs have.
  return dtype != at::kFloat && head_dim % 8 == 0 && (head_dim <= 192 || head_dim == 256);
}

/// What its backward allocates beside its three results: the queries' gradient in fp32, with 128
/// more rows for each document, and with grouped heads those of keys and values for every query
/// head.
inline int64_t flash_backward_bytes(const HeadShape& shape, int64_t rows, int64_t keys,
                                    int64_t documents) {
  const int64_t unit = shape.head_dim <= 128 ? 32 : 64;
  const int64_t rounded = (shape.head_dim + unit - 1) / unit * unit;
  const int64_t expanded = shape.kv_heads == shape.heads ? 0 : 2 * keys * shape.query_width();
  return 4 * (rows + 128 * documents) * shape.heads * (rounded + 1) + 2 * expanded;
}

constexpr Type type_of(at::ScalarType dtype) {
  if (dtype == at::kBFloat16) return Type::bf16;
  return dtype == at::kHalf ? Type::fp16 : Type::fp32;
}

}  // namespace twinstep::optimized::gpu
