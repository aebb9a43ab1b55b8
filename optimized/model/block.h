#pragma once

#include "optimized/model/taps.h"

namespace twinstep::optimized {

/// How a micro-batch's rows form documents.
struct RowContext {
  Branches branches;
  std::span<const PathGroup> groups;
  at::Tensor cos_sin;  // [rows, rotary width]; undefined without rotary positions
  /// If defined, only these rows go on after attention, and the block's output has only them.
  at::Tensor wanted;

  /// The start of a matrix that has room for every row.
  at::Tensor room_in(const at::Tensor& all) const {
    return wanted.defined() ? all.narrow(0, 0, wanted.numel()) : all;
  }
};

/// The gradient of the residual stream, which is also that of a branch that is added to it.
struct StreamGradient {
  at::Tensor stream;  // fp32
  at::Tensor branch;  // the same as an activation: a rounded copy, or `stream` itself

  at::Tensor rounded_copy() const { return branch.is_same(stream) ? at::Tensor() : branch; }
};

/// One layer of the transformer, with its backward pass written out:
///   x += attention_out(attend(qkv(norm(x))));  x += mlp_out(activate(mlp_in(norm(x))))
/// Each addition is left to the norm that follows it, which has to read the sum anyway.
class Block {
 public:
  /// What backward needs, in the workspace.
  struct Saved {
    Normed before_attention;
    std::vector<Normed> heads;  // with `qk_norm`: of the queries and of the keys
    Attention attention;
    at::Tensor attended_w;
    Normed after_attention;  // with `post_norms`
    Normed before_mlp;
    at::Tensor preactivation;
    at::Tensor activated_w;
    Normed after_mlp;
  };

  Block(LayerSpec spec, BlockLayout layout, Layers& layers);

  /// `x` [rows, hidden] is the input, and is first filled with the sum of `terms` if there are any.
  /// Fills `out`, whose sum is the output, and whose branch may be that of `terms`.
  Saved forward(const BucketView& bucket, const RowContext& rows, const at::Tensor& x,
                const Residual& terms, const Residual& out);
  /// Only what backward needs.
  Saved recompute(const BucketView& bucket, const RowContext& rows, const at::Tensor& x);

  /// Turns `d_x` from the gradient of the output, in its first rows, into that of the input.
  void backward(const BucketView& bucket, const RowContext& rows, const Saved& saved,
                const StreamGradient& d_x);

 private:
  Saved all_but_last_product(const BucketView& bucket, const RowContext& rows, const at::Tensor& x,
                             const Residual& terms, const Residual& out);
  void attend(const BucketView& bucket, const RowContext& rows, Saved& saved);
  HeadSteps head_steps(const BucketView& bucket, const RowContext& rows, const Saved& saved) const;

  void attention_backward(const BucketView& bucket, const RowContext& rows, const Saved& saved,
                          const StreamGradient& d_x);
  at::Tensor spread(const RowContext& rows, const at::Tensor& d_attended,
                    const at::Tensor& d_stream);
  void mlp_backward(const BucketView& bucket, const Saved& saved, const StreamGradient& d_x);

  Normed project(const Layer& linear, const Layer& post_norm, const BucketView& bucket,
                 const at::Tensor& in_w, const at::Tensor& branch);
  at::Tensor project_backward(const Layer& linear, const Layer& post_norm, const BucketView& bucket,
                              const at::Tensor& in_w, const Normed& normed,
                              const at::Tensor& d_branch, Point projected);
  void enter_backward(const Layer& norm, const Layer& linear, const BucketView& bucket,
                      const Normed& normed, const at::Tensor& d_out, const StreamGradient& d_x,
                      Point after_norm);

  LayerSpec spec_;
  BlockLayout layout_;
  Layers& layers_;
  HeadShape heads_;
};

}  // namespace twinstep::optimized
