#include "optimized/model/block.h"

#include "optimized/backend/span.h"

namespace twinstep::optimized {

Block::Block(const ModelSpec& model, BlockLayout layout, Layers& layers)
    : layout_(std::move(layout)),
      layers_(layers),
      heads_{model.heads, model.kv_heads, model.head_dim},
      activation_(model.family == Family::llama ? Activation::swiglu : Activation::gelu_tanh) {}

Block::Saved Block::forward(const BucketView& bucket, const RowContext& rows, const at::Tensor& x,
                            const at::Tensor& out) {
  Workspace& workspace = layers_.workspace;
  const int64_t n = x.size(0);
  Saved saved;

  saved.before_attention = layers_.norm(layout_.attention_norm, bucket, x);
  saved.attention = {.shape = heads_,
                     .bounds = rows.bounds,
                     .working = layers_.working,
                     .qkv = workspace.take(n, heads_.qkv_width()),
                     .output = workspace.take(n, heads_.query_width()),
                     .log_sums = workspace.take(heads_.heads, n)};
  layers_.linear(layout_.qkv, bucket, saved.before_attention.output_w, saved.attention.qkv);
  in_span("attention", [&] {
    if (rows.cos_sin.defined()) {
      layers_.kernels.rotate(saved.attention.qkv, heads_, rows.cos_sin, /*backward=*/false);
    }
    layers_.kernels.attend(saved.attention);
  });
  saved.attended_w = layers_.to_working(saved.attention.output);
  const at::Tensor middle = workspace.take(n, x.size(1)).copy_(x);
  layers_.linear(layout_.attention_out, bucket, saved.attended_w, middle, /*accumulate=*/true);

  saved.before_mlp = layers_.norm(layout_.mlp_norm, bucket, middle);
  saved.preactivation = workspace.take(n, layout_.mlp_in.weight.shape[1]);
  saved.activated_w = workspace.take(n, layout_.mlp_out.weight.shape[0], layers_.working);
  layers_.linear(layout_.mlp_in, bucket, saved.before_mlp.output_w, saved.preactivation);
  in_span("activation",
          [&] { layers_.kernels.activate(activation_, saved.preactivation, saved.activated_w); });
  if (out.defined()) {
    out.copy_(middle);
    layers_.linear(layout_.mlp_out, bucket, saved.activated_w, out, /*accumulate=*/true);
  }
  return saved;
}

void Block::backward(const BucketView& bucket, const RowContext& rows, const Saved& saved,
                     const at::Tensor& d_x) {
  mlp_backward(bucket, saved, d_x);
  attention_backward(bucket, rows, saved, d_x);
}

void Block::mlp_backward(const BucketView& bucket, const Saved& saved, const at::Tensor& d_x) {
  const Workspace::Scope scope(layers_.workspace);
  const at::Tensor d_activated =
      layers_.linear_backward(layout_.mlp_out, bucket, saved.activated_w, d_x);
  const at::Tensor d_preactivation_w =
      layers_.workspace.take(d_x.size(0), saved.preactivation.size(1), layers_.working);
  in_span("activation", [&] {
    layers_.kernels.activate_backward(activation_, saved.preactivation, d_activated,
                                      d_preactivation_w);
  });
  const at::Tensor d_normed =
      layers_.linear_backward(layout_.mlp_in, bucket, saved.before_mlp.output_w, d_preactivation_w);
  layers_.norm_backward(layout_.mlp_norm, bucket, saved.before_mlp, d_normed, d_x);
}

void Block::attention_backward(const BucketView& bucket, const RowContext& rows, const Saved& saved,
                               const at::Tensor& d_x) {
  const Workspace::Scope scope(layers_.workspace);
  const at::Tensor d_attended =
      layers_.linear_backward(layout_.attention_out, bucket, saved.attended_w, d_x);
  const at::Tensor d_qkv = layers_.workspace.take(d_x.size(0), heads_.qkv_width());
  in_span("attention", [&] {
    layers_.kernels.attend_backward(saved.attention, d_attended, d_qkv);
    if (rows.cos_sin.defined()) {
      layers_.kernels.rotate(d_qkv, heads_, rows.cos_sin, /*backward=*/true);
    }
  });
  const at::Tensor d_normed =
      layers_.linear_backward(layout_.qkv, bucket, saved.before_attention.output_w, d_qkv);
  layers_.norm_backward(layout_.attention_norm, bucket, saved.before_attention, d_normed, d_x);
}

}  // namespace twinstep::optimized
