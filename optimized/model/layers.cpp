#include "optimized/model/layers.h"

#include "optimized/backend/span.h"

namespace twinstep::optimized {

void Layers::linear(const Layer& layer, const BucketView& bucket, const at::Tensor& x_w,
                    const at::Tensor& out) {
  const Span span("linear");
  const at::Tensor weight = layer.weight.in(bucket.weights);
  if (const at::Tensor bias = layer.bias.in(bucket.weights); bias.defined()) {
    kernels.matmul_with_bias(out, x_w, weight, bias);
  } else {
    kernels.matmul(out, x_w, weight, /*accumulate=*/false);
  }
}

at::Tensor Layers::linear_backward(const Layer& layer, const BucketView& bucket,
                                   const at::Tensor& x_w, const at::Tensor& d_out) {
  const Span span("linear");
  const at::Tensor d_out_w = to_working(d_out);
  const at::Tensor d_weight = layer.weight.in(bucket.gradient);
  if (d_weight.is_contiguous()) {
    kernels.matmul(d_weight, x_w.t(), d_out_w, /*accumulate=*/true);
  } else {
    kernels.matmul(d_weight.t(), d_out_w.t(), x_w, /*accumulate=*/true);
  }
  if (const at::Tensor d_bias = layer.bias.in(bucket.gradient); d_bias.defined()) {
    kernels.add_column_sums(d_bias, d_out);
  }
  at::Tensor d_x = new_activations(x_w.size(0), x_w.size(1));
  kernels.matmul(d_x, d_out_w, layer.weight.in(bucket.weights).t(), /*accumulate=*/false);
  return d_x;
}

Normed Layers::norm(const Layer& layer, const BucketView& bucket, const at::Tensor& x,
                    const Residual& terms, at::Tensor out) {
  const Span span("norm");
  if (!out.defined()) out = new_working(x.size(0), x.size(1));
  Normed normed{x, workspace.take(x.size(0), 2), out};
  kernels.norm(norm_of(layer, bucket, normed), terms, out);
  return normed;
}

void Layers::norm_backward(const Layer& layer, const BucketView& bucket, const Normed& normed,
                           NormGradients d) {
  const Span span("norm");
  d.gain = layer.weight.in(bucket.gradient);
  d.bias = layer.bias.in(bucket.gradient);
  kernels.norm_backward(norm_of(layer, bucket, normed), d);
}

Norm Layers::norm_of(const Layer& layer, const BucketView& bucket, const Normed& normed) const {
  return {.input = normed.input,
          .statistics = normed.statistics,
          .gain_w = layer.weight.in(bucket.weights),
          .bias_w = layer.bias.in(bucket.weights),
          .gain_offset = norm_.gain_offset,
          .eps = norm_.eps};
}

at::Tensor Layers::to_working(const at::Tensor& x) {
  return x.dtype() == plan.working() ? x : new_working(x.size(0), x.size(1)).copy_(x);
}

}  // namespace twinstep::optimized
