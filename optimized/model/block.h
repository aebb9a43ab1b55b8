#pragma once

#include "optimized/model/layers.h"

namespace twinstep::optimized {

/// How a micro-batch's rows form documents.
struct RowContext {
  std::span<const int64_t> bounds;
  at::Tensor cos_sin;  // [rows, head_dim]; undefined without rotary positions
};

/// One transformer block of either family, with its backward pass written out:
///   x += attention_out(attend(qkv(norm(x))));  x += mlp_out(activate(mlp_in(norm(x))))
class Block {
 public:
  /// What backward needs, in the workspace.
  struct Saved {
    Normed before_attention;
    Attention attention;
    at::Tensor attended_w;
    Normed before_mlp;
    at::Tensor preactivation;
    at::Tensor activated_w;
  };

  Block(const ModelSpec& model, BlockLayout layout, Layers& layers);

  /// Writes the block's output for `x` [rows, hidden] to `out`. With `out` undefined it leaves the
  /// last product out, which is all that recomputation for backward needs.
  Saved forward(const BucketView& bucket, const RowContext& rows, const at::Tensor& x,
                const at::Tensor& out);

  /// Turns `d_x` from the gradient of the output into that of the input.
  void backward(const BucketView& bucket, const RowContext& rows, const Saved& saved,
                const at::Tensor& d_x);

 private:
  void mlp_backward(const BucketView& bucket, const Saved& saved, const at::Tensor& d_x);
  void attention_backward(const BucketView& bucket, const RowContext& rows, const Saved& saved,
                          const at::Tensor& d_x);

  BlockLayout layout_;
  Layers& layers_;
  HeadShape heads_;
  Activation activation_;
};

}  // namespace twinstep::optimized
