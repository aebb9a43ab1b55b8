#pragma once

#include "optimized/model/layers.h"

namespace twinstep::optimized {

/// How a micro-batch's rows form documents.
struct RowContext {
  std::span<const int64_t> bounds;
  at::Tensor cos_sin;  // [rows, rotary width]; undefined without rotary positions
};

/// One layer of the transformer, with its backward pass written out:
///   x += attention_out(attend(qkv(norm(x))));  x += mlp_out(activate(mlp_in(norm(x))))
class Block {
 public:
  /// What backward needs, in the workspace.
  struct Saved {
    Normed before_attention;
    Normed queries;  // with `qk_norm`
    Normed keys;
    Attention attention;
    at::Tensor attended_w;
    Normed after_attention;  // with `post_norms`
    Normed before_mlp;
    at::Tensor preactivation;
    at::Tensor activated_w;
    Normed after_mlp;
  };

  Block(LayerSpec spec, BlockLayout layout, Layers& layers);

  /// Writes the block's output for `x` [rows, hidden] to `out`. With `out` undefined it computes
  /// only what backward needs.
  Saved forward(const BucketView& bucket, const RowContext& rows, const at::Tensor& x,
                const at::Tensor& out);

  /// Turns `d_x` from the gradient of the output into that of the input.
  void backward(const BucketView& bucket, const RowContext& rows, const Saved& saved,
                const at::Tensor& d_x);

 private:
  void attention_forward(const BucketView& bucket, const RowContext& rows, const at::Tensor& x,
                         const at::Tensor& out, Saved& saved);
  void attention_backward(const BucketView& bucket, const RowContext& rows, const Saved& saved,
                          const at::Tensor& d_x);
  void mlp_forward(const BucketView& bucket, const at::Tensor& x, at::Tensor out, Saved& saved);
  void mlp_backward(const BucketView& bucket, const Saved& saved, const at::Tensor& d_x);

  void norm_heads(const BucketView& bucket, Saved& saved);
  void norm_heads_backward(const BucketView& bucket, const Saved& saved, const at::Tensor& d_qkv);
  std::pair<at::Tensor, at::Tensor> query_and_key_heads(const at::Tensor& qkv) const;

  Normed project_and_add(const Layer& linear, const Layer& post_norm, const BucketView& bucket,
                         const at::Tensor& in_w, const at::Tensor& x, const at::Tensor& out);
  at::Tensor project_backward(const Layer& linear, const Layer& post_norm, const BucketView& bucket,
                              const at::Tensor& in_w, const Normed& normed, const at::Tensor& d_x);

  LayerSpec spec_;
  BlockLayout layout_;
  Layers& layers_;
  HeadShape heads_;
};

}  // namespace twinstep::optimized
