#pragma once

#include "harness/spec/flop_count.h"
#include "harness/spec/layer_spec.h"
#include "harness/spec/objective_spec.h"

#include <ATen/core/Tensor.h>

#include <span>

namespace twinstep::optimized {

struct HeadShape {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;

  int64_t query_width() const { return heads * head_dim; }
  int64_t key_width() const { return kv_heads * head_dim; }
  /// A row of `qkv` holds all the queries, then the keys, then the values.
  int64_t qkv_width() const { return query_width() + 2 * key_width(); }
};

/// Attention over the documents of a micro-batch.
struct Attention {
  HeadShape shape;
  double scale = 1;                 // of the scores
  int64_t window = INT64_MAX;       // a token attends to this many, itself included
  std::span<const int64_t> bounds;  // [documents + 1], on the host
  at::ScalarType working;           // the kernel may round its operands to this
  at::Tensor qkv;                   // [rows, qkv_width]
  at::Tensor output;                // [rows, query_width]
  // From the forward kernel to the backward one, which may use either.
  at::Tensor log_sums;  // [heads, rows]: the log of each softmax's denominator
  std::vector<at::Tensor> kept;
};

/// A norm over the last dimension: LayerNorm where there is a bias, else RMSNorm.
struct Norm {
  at::Tensor input;       // [rows, width], or a view [rows, heads, width]
  at::Tensor statistics;  // [..., 2]: the mean (0 for RMSNorm) and 1 / deviation
  at::Tensor gain;        // [width]
  at::Tensor bias;
};

struct NormGradients {
  at::Tensor out;
  at::Tensor input;  // may be `out` itself, unless it accumulates
  bool accumulate;   // whether `input` is added to, as `gain` and `bias` always are
  at::Tensor gain;
  at::Tensor bias;  // undefined for RMSNorm
};

/// The model's operations on one device. One rule gives the dtypes: what a matrix product reads is
/// in the working precision (marked `_w`), and everything else is fp32. Rows may be zero.
class Kernels {
 public:
  virtual ~Kernels() = default;

  /// out [m, n] = or += a_w [m, k] @ b_w [k, n]. Either operand may be a transposed view.
  virtual void matmul(const at::Tensor& out, const at::Tensor& a_w, const at::Tensor& b_w,
                      bool accumulate) = 0;

  /// table[indices[i]] += rows[i], in the same order every time.
  virtual void add_rows(const at::Tensor& table, const at::Tensor& indices,
                        const at::Tensor& rows) = 0;

  /// Fills `norm.statistics` and `out`, which may be in any precision.
  virtual void norm(const Norm& norm, double eps, const at::Tensor& out) = 0;
  virtual void norm_backward(const Norm& norm, const NormGradients& d) = 0;

  /// Turns the queries and keys in place. `cos_sin` is [rows, width]: the cosines of a row's
  /// angles, then the sines. A head's elements after the first `width` stay as they are. The
  /// gradient is the same turn with `backward` set.
  virtual void rotate(const at::Tensor& qkv, const HeadShape& shape, const at::Tensor& cos_sin,
                      bool backward) = 0;

  /// Causal attention within each document. Fills `output`.
  virtual void attend(Attention& attention) = 0;
  virtual void attend_backward(const Attention& attention, const at::Tensor& d_output,
                               const at::Tensor& d_qkv) = 0;

  /// [rows, width] -> [rows, width]. An input of [rows, 2 * width] is gated: the gate, then up.
  virtual void activate(Activation kind, const at::Tensor& input, const at::Tensor& out_w) = 0;
  virtual void activate_backward(Activation kind, const at::Tensor& input, const at::Tensor& d_out,
                                 const at::Tensor& d_input_w) = 0;

  /// losses[i] is the objective's loss of targets[i], and d_logits_w[i] the gradient of
  /// weights[i] * losses[i]. Destroys `logits`, which `d_logits_w` may be.
  virtual void cross_entropy(const ObjectiveSpec& objective, const at::Tensor& logits,
                             const at::Tensor& targets, const at::Tensor& weights,
                             const at::Tensor& losses, const at::Tensor& d_logits_w) = 0;

  /// The library that multiplies matrices of this dtype.
  virtual std::string matmul_library(at::ScalarType dtype) const = 0;

  /// The FLOPs of the products that ran since the last call, tallied where they ran.
  FlopCount take_executed() { return std::exchange(executed_, 0); }

 protected:
  void tally(FlopCount multiply_adds) { executed_ += 2 * multiply_adds; }

 private:
  FlopCount executed_;
};

}  // namespace twinstep::optimized
