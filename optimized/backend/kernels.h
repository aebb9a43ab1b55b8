#pragma once

#include "harness/spec/flop_count.h"
#include "harness/spec/layer_spec.h"
#include "harness/spec/objective_spec.h"
#include "optimized/backend/branch.h"
#include "optimized/backend/surrogate.h"

#include <ATen/core/Tensor.h>

#include <array>
#include <span>

namespace twinstep::optimized {

/// The queries, the keys and the values, each [rows, heads, head_dim].
using HeadViews = std::array<at::Tensor, 3>;

struct HeadShape {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;

  int64_t query_width() const { return heads * head_dim; }
  int64_t key_width() const { return kv_heads * head_dim; }
  /// A row of `qkv` holds all the queries, then the keys, then the values.
  int64_t qkv_width() const { return query_width() + 2 * key_width(); }

  HeadViews views_of(const at::Tensor& qkv) const {
    const at::Tensor all = qkv.unflatten(1, {heads + 2 * kv_heads, head_dim});
    return {all.narrow(1, 0, heads), all.narrow(1, heads, kv_heads),
            all.narrow(1, heads + kv_heads, kv_heads)};
  }
};

/// Neighbouring branches as a GPU's attention takes them. The queries are their rows, and the keys
/// are their paths laid end to end. A branch's queries are then the last of its keys.
struct PathGroup {
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t most_queries = 0;  // of one branch
  int64_t most_keys = 0;
  // On the device.
  at::Tensor query_bounds;  // [branches + 1] in int32, from 0
  at::Tensor key_bounds;
  /// The row of each key, and their order for Kernels::add_rows. Undefined where no token is
  /// shared, so that the keys are the rows themselves.
  at::Tensor key_rows;
  at::Tensor key_order;
};

/// Attention over the documents of a micro-batch.
struct Attention {
  HeadShape shape;
  double scale = 1;            // of the scores
  int64_t window = INT64_MAX;  // a token attends to this many, itself included
  Branches branches;
  std::span<const PathGroup> groups;  // the same, for a GPU
  at::ScalarType working;             // the kernel may round its operands to this
  at::Tensor qkv;                     // [rows, qkv_width]
  /// [rows, query_width]. A GPU's fused kernels allocate this and `log_sums` themselves.
  at::Tensor output;
  // From the forward kernel to the backward one, which may use either.
  at::Tensor log_sums;  // [heads, rows]: the log of each softmax's denominator
  std::vector<at::Tensor> kept;
};

/// The residual stream, with an addition that is still to be made.
struct Residual {
  at::Tensor stream;  // fp32
  at::Tensor branch;
};

/// A norm over the last dimension: LayerNorm where there is a bias, else RMSNorm.
struct Norm {
  at::Tensor input;       // [rows, width], or a view [rows, heads, width]
  at::Tensor statistics;  // [..., 2] in fp32: the mean (0 for RMSNorm) and 1 / deviation
  at::Tensor gain_w;      // [width]
  at::Tensor bias_w;
  double gain_offset = 0;  // is added to the gain
  double eps = 0;

  /// In fp32, with its offset.
  at::Tensor gain() const {
    return gain_offset == 0 ? gain_w.to(at::kFloat) : gain_w.to(at::kFloat).add(gain_offset);
  }
};

struct NormGradients {
  at::Tensor out;
  at::Tensor input;         // may be `out` itself, unless it accumulates
  bool accumulate = false;  // whether `input`, then fp32, is added to
  at::Tensor input_w;       // if defined, takes a rounded copy of `input`
  at::Tensor gain;          // these two are fp32, and are added to
  at::Tensor bias;
};

/// What is done to the queries and keys before attention: a norm over each head, then a turn.
struct HeadSteps {
  HeadShape shape;
  /// For the queries and the keys, or none. Their inputs take a copy of the heads as they were.
  std::vector<Norm> norms;
  /// [rows, width] in fp32, or undefined: the cosines of a row's angles, then the sines. A head's
  /// elements after the first `width` do not turn.
  at::Tensor cos_sin;
};

/// What each row of logits is to predict.
struct Targets {
  at::Tensor ids;
  at::Tensor weights;   // of their losses, in the gradient
  at::Tensor rollouts;  // [rows, 2] in fp32, each a Rollout; only under `policy_gradient`
};

/// Null where there are none.
inline const Rollout* rollouts_of(const Targets& targets) {
  return targets.rollouts.defined() ? static_cast<const Rollout*>(targets.rollouts.const_data_ptr())
                                    : nullptr;
}

inline RatioBounds ratio_bounds(const ObjectiveSpec& objective) {
  return {static_cast<float>(1 - objective.epsilon),
          static_cast<float>(1 + objective.epsilon_high)};
}

/// The model's operations on one device. What a matrix product reads is in the working precision,
/// and is marked `_w`. The residual stream and the parameters' gradients are fp32. The other
/// activations are fp32 too, or with a GPU's fused kernels all in the working precision. Sums are
/// always taken in fp32. Rows may be zero.
class Kernels {
 public:
  virtual ~Kernels() = default;

  /// out [m, n] = or += a_w [m, k] @ b_w [k, n]. Either operand may be a transposed view.
  virtual void matmul(const at::Tensor& out, const at::Tensor& a_w, const at::Tensor& b_w,
                      bool accumulate) = 0;
  /// out = x_w @ weight_w + bias_w
  virtual void matmul_with_bias(const at::Tensor& out, const at::Tensor& x_w,
                                const at::Tensor& weight_w, const at::Tensor& bias_w) = 0;
  /// sums [width] += the rows of terms [rows, width]
  virtual void add_column_sums(const at::Tensor& sums, const at::Tensor& terms) = 0;

  /// out[i] = or += scale * table_w[indices[i]], in fp32.
  virtual void look_up(const at::Tensor& out, const at::Tensor& table_w, const at::Tensor& indices,
                       double scale, bool accumulate) = 0;
  /// table[indices[i]] += scale * rows[i] for each i of `order`, which has those of one index side
  /// by side. Both matrices are fp32.
  virtual void add_rows(const at::Tensor& table, const at::Tensor& indices, const at::Tensor& order,
                        const at::Tensor& rows, double scale) = 0;

  /// Fills `norm.statistics` and `out`, which may be in the working precision. If there are
  /// `terms`, it first fills `norm.input`, which may be their stream, with their sum.
  virtual void norm(const Norm& norm, const Residual& terms, const at::Tensor& out) = 0;
  virtual void norm_backward(const Norm& norm, const NormGradients& d) = 0;

  /// In place.
  virtual void prepare_heads(const HeadSteps& steps, const at::Tensor& qkv) = 0;
  /// Fills `d_qkv` from what attend_backward returned, and adds to the gradient of each norm's
  /// gain.
  virtual void prepare_heads_backward(const HeadSteps& steps, const HeadViews& d_prepared,
                                      const at::Tensor& d_qkv,
                                      std::span<const at::Tensor> d_gains) = 0;

  /// Causal attention along each branch's path. Fills `output`.
  virtual void attend(Attention& attention) = 0;
  /// Returns the gradients: as views of `d_qkv`, or else in memory of their own.
  virtual HeadViews attend_backward(const Attention& attention, const at::Tensor& d_output,
                                    const at::Tensor& d_qkv) = 0;

  /// [rows, width] -> [rows, width]. An input of [rows, 2 * width] is gated: the gate, then up.
  virtual void activate(Activation kind, const at::Tensor& input, const at::Tensor& out_w) = 0;
  virtual void activate_backward(Activation kind, const at::Tensor& input, const at::Tensor& d_out,
                                 const at::Tensor& d_input_w) = 0;

  /// losses[i] is the objective's loss of target i, and d_logits_w[i] the gradient of
  /// weights[i] * losses[i]. Destroys `logits`, which `d_logits_w` may be.
  virtual void loss(const ObjectiveSpec& objective, const at::Tensor& logits,
                    const Targets& targets, const at::Tensor& losses,
                    const at::Tensor& d_logits_w) = 0;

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
