#include "optimized/model/block.h"

#include "optimized/backend/span.h"

namespace twinstep::optimized {

Block::Block(LayerSpec spec, BlockLayout layout, Layers& layers)
    : spec_(std::move(spec)),
      layout_(std::move(layout)),
      layers_(layers),
      heads_{spec_.attention.heads, spec_.attention.kv_heads, spec_.attention.head_dim} {}

Block::Saved Block::forward(const BucketView& bucket, const RowContext& rows, const at::Tensor& x,
                            const at::Tensor& out) {
  Saved saved;
  const at::Tensor middle = layers_.workspace.take(x.size(0), x.size(1));
  attention_forward(bucket, rows, x, middle, saved);
  mlp_forward(bucket, middle, out, saved);
  return saved;
}

void Block::backward(const BucketView& bucket, const RowContext& rows, const Saved& saved,
                     const at::Tensor& d_x) {
  mlp_backward(bucket, saved, d_x);
  attention_backward(bucket, rows, saved, d_x);
}

void Block::attention_forward(const BucketView& bucket, const RowContext& rows, const at::Tensor& x,
                              const at::Tensor& out, Saved& saved) {
  Workspace& workspace = layers_.workspace;
  const int64_t n = x.size(0);
  saved.before_attention = layers_.norm(layout_.attention_norm, bucket, x);
  saved.attention = {.shape = heads_,
                     .scale = spec_.attention.score_scale(),
                     .window = spec_.attention.window.value_or(INT64_MAX),
                     .bounds = rows.bounds,
                     .working = layers_.working,
                     .qkv = workspace.take(n, heads_.qkv_width()),
                     .output = workspace.take(n, heads_.query_width()),
                     .log_sums = workspace.take(heads_.heads, n)};
  layers_.linear(layout_.qkv, bucket, saved.before_attention.output, saved.attention.qkv);
  if (spec_.attention.qk_norm) norm_heads(bucket, saved);
  in_span("attention", [&] {
    if (rows.cos_sin.defined()) {
      layers_.kernels.rotate(saved.attention.qkv, heads_, rows.cos_sin, /*backward=*/false);
    }
    layers_.kernels.attend(saved.attention);
  });
  saved.attended_w = layers_.to_working(saved.attention.output);
  saved.after_attention = project_and_add(layout_.attention_out, layout_.attention_post_norm,
                                          bucket, saved.attended_w, x, out);
}

void Block::attention_backward(const BucketView& bucket, const RowContext& rows, const Saved& saved,
                               const at::Tensor& d_x) {
  const Workspace::Scope scope(layers_.workspace);
  const at::Tensor d_attended =
      project_backward(layout_.attention_out, layout_.attention_post_norm, bucket, saved.attended_w,
                       saved.after_attention, d_x);
  const at::Tensor d_qkv = layers_.workspace.take(d_x.size(0), heads_.qkv_width());
  in_span("attention", [&] {
    layers_.kernels.attend_backward(saved.attention, d_attended, d_qkv);
    if (rows.cos_sin.defined()) {
      layers_.kernels.rotate(d_qkv, heads_, rows.cos_sin, /*backward=*/true);
    }
  });
  if (spec_.attention.qk_norm) norm_heads_backward(bucket, saved, d_qkv);
  const at::Tensor d_normed =
      layers_.linear_backward(layout_.qkv, bucket, saved.before_attention.output, d_qkv);
  layers_.norm_backward(layout_.attention_norm, bucket, saved.before_attention, d_normed, d_x,
                        /*accumulate=*/true);
}

void Block::mlp_forward(const BucketView& bucket, const at::Tensor& x, at::Tensor out,
                        Saved& saved) {
  Workspace& workspace = layers_.workspace;
  const int64_t n = x.size(0);
  saved.before_mlp = layers_.norm(layout_.mlp_norm, bucket, x);
  saved.preactivation = workspace.take(n, layout_.mlp_in.weight.shape[1]);
  saved.activated_w = workspace.take(n, spec_.mlp.size, layers_.working);
  layers_.linear(layout_.mlp_in, bucket, saved.before_mlp.output, saved.preactivation);
  in_span("activation", [&] {
    layers_.kernels.activate(spec_.mlp.activation, saved.preactivation, saved.activated_w);
  });
  if (!out.defined()) {
    if (!spec_.post_norms) return;  // backward reads the last product only through a post norm
    out = workspace.take(n, x.size(1));
  }
  saved.after_mlp =
      project_and_add(layout_.mlp_out, layout_.mlp_post_norm, bucket, saved.activated_w, x, out);
}

void Block::mlp_backward(const BucketView& bucket, const Saved& saved, const at::Tensor& d_x) {
  const Workspace::Scope scope(layers_.workspace);
  const at::Tensor d_activated = project_backward(layout_.mlp_out, layout_.mlp_post_norm, bucket,
                                                  saved.activated_w, saved.after_mlp, d_x);
  const at::Tensor d_preactivation_w =
      layers_.workspace.take(d_x.size(0), saved.preactivation.size(1), layers_.working);
  in_span("activation", [&] {
    layers_.kernels.activate_backward(spec_.mlp.activation, saved.preactivation, d_activated,
                                      d_preactivation_w);
  });
  const at::Tensor d_normed =
      layers_.linear_backward(layout_.mlp_in, bucket, saved.before_mlp.output, d_preactivation_w);
  layers_.norm_backward(layout_.mlp_norm, bucket, saved.before_mlp, d_normed, d_x,
                        /*accumulate=*/true);
}

// In place, so backward needs a copy of the heads as they were.
void Block::norm_heads(const BucketView& bucket, Saved& saved) {
  const at::Tensor& qkv = saved.attention.qkv;
  const int64_t width = heads_.query_width() + heads_.key_width();
  const at::Tensor copy = layers_.workspace.take(qkv.size(0), width).copy_(qkv.narrow(1, 0, width));
  const auto [queries, keys] = query_and_key_heads(copy);
  const auto [normed_queries, normed_keys] = query_and_key_heads(qkv);
  saved.queries = layers_.norm(layout_.q_norm, bucket, queries, normed_queries);
  saved.keys = layers_.norm(layout_.k_norm, bucket, keys, normed_keys);
}

void Block::norm_heads_backward(const BucketView& bucket, const Saved& saved,
                                const at::Tensor& d_qkv) {
  const auto [d_q, d_k] = query_and_key_heads(d_qkv);
  layers_.norm_backward(layout_.q_norm, bucket, saved.queries, d_q, d_q, /*accumulate=*/false);
  layers_.norm_backward(layout_.k_norm, bucket, saved.keys, d_k, d_k, /*accumulate=*/false);
}

// Views of [rows, heads, head_dim] and [rows, kv_heads, head_dim].
std::pair<at::Tensor, at::Tensor> Block::query_and_key_heads(const at::Tensor& qkv) const {
  const at::Tensor all = qkv.unflatten(1, {qkv.size(1) / heads_.head_dim, heads_.head_dim});
  return {all.narrow(1, 0, heads_.heads), all.narrow(1, heads_.heads, heads_.kv_heads)};
}

// The end of a sublayer: out = x + linear(in_w), or x + post_norm(linear(in_w)).
Normed Block::project_and_add(const Layer& linear, const Layer& post_norm, const BucketView& bucket,
                              const at::Tensor& in_w, const at::Tensor& x, const at::Tensor& out) {
  if (!spec_.post_norms) {
    layers_.linear(linear, bucket, in_w, out.copy_(x), /*accumulate=*/true);
    return {};
  }
  const at::Tensor projected = layers_.workspace.take(x.size(0), x.size(1));
  layers_.linear(linear, bucket, in_w, projected);
  Normed normed = layers_.norm(post_norm, bucket, projected, out);
  out.add_(x);
  return normed;
}

// Returns the gradient of `in_w`.
at::Tensor Block::project_backward(const Layer& linear, const Layer& post_norm,
                                   const BucketView& bucket, const at::Tensor& in_w,
                                   const Normed& normed, const at::Tensor& d_x) {
  if (!spec_.post_norms) return layers_.linear_backward(linear, bucket, in_w, d_x);
  const at::Tensor d_projected = layers_.workspace.take(d_x.size(0), d_x.size(1));
  layers_.norm_backward(post_norm, bucket, normed, d_x, d_projected, /*accumulate=*/false);
  return layers_.linear_backward(linear, bucket, in_w, d_projected);
}

}  // namespace twinstep::optimized
