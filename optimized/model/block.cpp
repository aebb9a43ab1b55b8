#include "optimized/model/block.h"

#include "optimized/backend/span.h"

#include <ATen/ops/index_select.h>

namespace twinstep::optimized {

Block::Block(LayerSpec spec, BlockLayout layout, Layers& layers)
    : spec_(std::move(spec)),
      layout_(std::move(layout)),
      layers_(layers),
      heads_{spec_.attention.heads, spec_.attention.kv_heads, spec_.attention.head_dim} {}

Block::Saved Block::forward(const BucketView& bucket, const RowContext& rows, const at::Tensor& x,
                            const Residual& terms, const Residual& out) {
  Saved saved = all_but_last_product(bucket, rows, x, terms, out);
  saved.after_mlp =
      project(layout_.mlp_out, layout_.mlp_post_norm, bucket, saved.activated_w, out.branch);
  if (spec_.post_norms) tap_value(Point::mlp_projected, saved.after_mlp.input);
  tap_value(Point::mlp_branch, out.branch);
  return saved;
}

Block::Saved Block::recompute(const BucketView& bucket, const RowContext& rows,
                              const at::Tensor& x) {
  const Residual out{rows.room_in(layers_.workspace.take(x.size(0), x.size(1))),
                     rows.room_in(layers_.new_activations(x.size(0), x.size(1)))};
  // Backward reads the last product only through a post norm.
  return spec_.post_norms ? forward(bucket, rows, x, {}, out)
                          : all_but_last_product(bucket, rows, x, {}, out);
}

Block::Saved Block::all_but_last_product(const BucketView& bucket, const RowContext& rows,
                                         const at::Tensor& x, const Residual& terms,
                                         const Residual& out) {
  Saved saved;
  saved.before_attention = layers_.norm(layout_.attention_norm, bucket, x, terms);
  tap_value(Point::input, x);
  tap_value(Point::attention_normed, saved.before_attention.output);
  attend(bucket, rows, saved);
  const int64_t n = out.stream.size(0);
  at::Tensor stream = x;
  if (rows.wanted.defined()) {
    stream = out.stream;
    at::index_select_out(stream, x, 0, rows.wanted);
    const at::Tensor all =
        std::exchange(saved.attended_w, layers_.new_working(n, heads_.query_width()));
    at::index_select_out(saved.attended_w, all, 0, rows.wanted);
  }
  saved.after_attention = project(layout_.attention_out, layout_.attention_post_norm, bucket,
                                  saved.attended_w, out.branch);
  if (spec_.post_norms) tap_value(Point::attention_projected, saved.after_attention.input);
  tap_value(Point::attention_branch, out.branch);

  saved.before_mlp = layers_.norm(layout_.mlp_norm, bucket, out.stream, {stream, out.branch});
  tap_value(Point::middle, out.stream);
  tap_value(Point::mlp_normed, saved.before_mlp.output);
  saved.preactivation = layers_.new_activations(n, layout_.mlp_in.weight.shape[1]);
  saved.activated_w = layers_.new_working(n, spec_.mlp.size);
  layers_.linear(layout_.mlp_in, bucket, saved.before_mlp.output, saved.preactivation);
  tap_value(Point::preactivation, saved.preactivation);
  in_span("activation", [&] {
    layers_.kernels.activate(spec_.mlp.activation, saved.preactivation, saved.activated_w);
  });
  tap_value(Point::activated, saved.activated_w);
  return saved;
}

void Block::attend(const BucketView& bucket, const RowContext& rows, Saved& saved) {
  const at::Tensor& x_w = saved.before_attention.output;
  const int64_t n = x_w.size(0);
  Attention& attention = saved.attention;
  attention = {.shape = heads_,
               .scale = spec_.attention.score_scale(),
               .window = spec_.attention.window.value_or(INT64_MAX),
               .branches = rows.branches,
               .groups = rows.groups,
               .working = layers_.plan.working(),
               .qkv = layers_.new_activations(n, heads_.qkv_width())};
  if (!layers_.plan.attention_allocates()) {
    attention.output = layers_.new_activations(n, heads_.query_width());
    attention.log_sums = layers_.workspace.take(heads_.heads, n);
  }
  if (spec_.attention.qk_norm) {
    for (const int64_t count : {heads_.heads, heads_.kv_heads}) {
      saved.heads.push_back(
          {layers_.new_activations(n * count, heads_.head_dim).view({n, count, heads_.head_dim}),
           layers_.workspace.take(n * count, 2).view({n, count, 2})});
    }
  }
  layers_.linear(layout_.qkv, bucket, x_w, attention.qkv);
  tap_value(Point::qkv, attention.qkv);
  in_span("attention", [&] {
    layers_.kernels.prepare_heads(head_steps(bucket, rows, saved), attention.qkv);
    layers_.kernels.attend(attention);
  });
  saved.attended_w = layers_.to_working(attention.output);
  tap_value(Point::attended, saved.attended_w);
}

HeadSteps Block::head_steps(const BucketView& bucket, const RowContext& rows,
                            const Saved& saved) const {
  HeadSteps steps{.shape = heads_, .cos_sin = rows.cos_sin};
  if (spec_.attention.qk_norm) {
    steps.norms = {layers_.norm_of(layout_.q_norm, bucket, saved.heads[0]),
                   layers_.norm_of(layout_.k_norm, bucket, saved.heads[1])};
  }
  return steps;
}

void Block::backward(const BucketView& bucket, const RowContext& rows, const Saved& saved,
                     const StreamGradient& d_x) {
  const at::Tensor stream = rows.room_in(d_x.stream);
  const StreamGradient d_out{stream,
                             d_x.rounded_copy().defined() ? rows.room_in(d_x.branch) : stream};
  tap_gradient(Point::output, d_out.stream);
  tap_gradient(Point::mlp_branch, d_out.branch);
  mlp_backward(bucket, saved, d_out);
  tap_gradient(Point::middle, d_out.stream);
  tap_gradient(Point::attention_branch, d_out.branch);
  attention_backward(bucket, rows, saved, d_x);
  tap_gradient(Point::input, d_x.stream);
}

void Block::attention_backward(const BucketView& bucket, const RowContext& rows, const Saved& saved,
                               const StreamGradient& d_x) {
  const Workspace::Scope scope(layers_.workspace);
  at::Tensor d_attended =
      project_backward(layout_.attention_out, layout_.attention_post_norm, bucket, saved.attended_w,
                       saved.after_attention, rows.room_in(d_x.branch), Point::attention_projected);
  if (rows.wanted.defined()) d_attended = spread(rows, d_attended, d_x.stream);
  tap_gradient(Point::attended, d_attended);
  const at::Tensor d_qkv = layers_.new_activations(d_attended.size(0), heads_.qkv_width());
  const std::array d_gains{layout_.q_norm.weight.in(bucket.gradient),
                           layout_.k_norm.weight.in(bucket.gradient)};
  in_span("attention", [&] {
    const HeadViews d_heads = layers_.kernels.attend_backward(saved.attention, d_attended, d_qkv);
    layers_.kernels.prepare_heads_backward(head_steps(bucket, rows, saved), d_heads, d_qkv,
                                           d_gains);
  });
  tap_gradient(Point::qkv, d_qkv);
  enter_backward(layout_.attention_norm, layout_.qkv, bucket, saved.before_attention, d_qkv, d_x,
                 Point::attention_normed);
}

// Puts the wanted rows of both back in their places, between rows of zeros.
at::Tensor Block::spread(const RowContext& rows, const at::Tensor& d_attended,
                         const at::Tensor& d_stream) {
  const at::Tensor wanted = layers_.workspace.take(rows.wanted.numel(), d_stream.size(1));
  wanted.copy_(rows.room_in(d_stream));
  d_stream.zero_().index_copy_(0, rows.wanted, wanted);
  return layers_.new_activations(d_stream.size(0), d_attended.size(1))
      .zero_()
      .index_copy_(0, rows.wanted, d_attended);
}

void Block::mlp_backward(const BucketView& bucket, const Saved& saved, const StreamGradient& d_x) {
  const Workspace::Scope scope(layers_.workspace);
  const at::Tensor d_activated =
      project_backward(layout_.mlp_out, layout_.mlp_post_norm, bucket, saved.activated_w,
                       saved.after_mlp, d_x.branch, Point::mlp_projected);
  tap_gradient(Point::activated, d_activated);
  const at::Tensor d_preactivation_w =
      layers_.new_working(d_activated.size(0), saved.preactivation.size(1));
  in_span("activation", [&] {
    layers_.kernels.activate_backward(spec_.mlp.activation, saved.preactivation, d_activated,
                                      d_preactivation_w);
  });
  tap_gradient(Point::preactivation, d_preactivation_w);
  enter_backward(layout_.mlp_norm, layout_.mlp_in, bucket, saved.before_mlp, d_preactivation_w, d_x,
                 Point::mlp_normed);
}

// The end of a sublayer: branch = linear(in_w), or post_norm(linear(in_w)).
Normed Block::project(const Layer& linear, const Layer& post_norm, const BucketView& bucket,
                      const at::Tensor& in_w, const at::Tensor& branch) {
  if (!spec_.post_norms) {
    layers_.linear(linear, bucket, in_w, branch);
    return {};
  }
  const at::Tensor projected = layers_.new_activations(branch.size(0), branch.size(1));
  layers_.linear(linear, bucket, in_w, projected);
  return layers_.norm(post_norm, bucket, projected, {}, branch);
}

// Returns the gradient of `in_w`.
at::Tensor Block::project_backward(const Layer& linear, const Layer& post_norm,
                                   const BucketView& bucket, const at::Tensor& in_w,
                                   const Normed& normed, const at::Tensor& d_branch,
                                   Point projected) {
  if (!spec_.post_norms) return layers_.linear_backward(linear, bucket, in_w, d_branch);
  const at::Tensor d_projected = layers_.new_activations(d_branch.size(0), d_branch.size(1));
  layers_.norm_backward(post_norm, bucket, normed, {.out = d_branch, .input = d_projected});
  tap_gradient(projected, d_projected);
  tap_gradient(projected == Point::mlp_projected ? Point::mlp_branch : Point::attention_branch,
               d_branch);
  return layers_.linear_backward(linear, bucket, in_w, d_projected);
}

// The start of a sublayer, linear(norm(x)). Adds the gradient of x to `d_x`.
void Block::enter_backward(const Layer& norm, const Layer& linear, const BucketView& bucket,
                           const Normed& normed, const at::Tensor& d_out, const StreamGradient& d_x,
                           Point after_norm) {
  const at::Tensor d_normed = layers_.linear_backward(linear, bucket, normed.output, d_out);
  tap_gradient(after_norm, d_normed);
  layers_.norm_backward(
      norm, bucket, normed,
      {.out = d_normed, .input = d_x.stream, .accumulate = true, .input_w = d_x.rounded_copy()});
}

}  // namespace twinstep::optimized
