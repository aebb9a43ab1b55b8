#include "optimized/model/layers.h"

#include "optimized/backend/span.h"

namespace twinstep::optimized {

void Layers::linear(const Layer& layer, const BucketView& bucket, const at::Tensor& x_w,
                    const at::Tensor& out, bool accumulate) {
  const Span span("linear");
  kernels.matmul(out, x_w, layer.weight.in(bucket.weights), accumulate);
  if (const at::Tensor bias = layer.bias.in(bucket.weights); bias.defined()) out.add_(bias);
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
    d_bias.add_(d_out.sum(0, /*keepdim=*/false, at::kFloat));
  }
  at::Tensor d_x = workspace.take(x_w.size(0), x_w.size(1));
  kernels.matmul(d_x, d_out_w, layer.weight.in(bucket.weights).t(), /*accumulate=*/false);
  return d_x;
}

Normed Layers::norm(const Layer& layer, const BucketView& bucket, const at::Tensor& x,
                    at::Tensor out) {
  const Span span("norm");
  if (!out.defined()) out = workspace.take(x.size(0), x.size(1), working);
  const at::Tensor statistics = workspace.take(x.numel() / x.size(-1), 2);
  Normed normed{x, x.dim() == 3 ? statistics.view({x.size(0), x.size(1), 2}) : statistics, out};
  kernels.norm(tensors_of(layer, bucket, normed), norm_.eps, out);
  return normed;
}

void Layers::norm_backward(const Layer& layer, const BucketView& bucket, const Normed& normed,
                           const at::Tensor& d_out, const at::Tensor& d_x, bool accumulate) {
  const Span span("norm");
  kernels.norm_backward(tensors_of(layer, bucket, normed),
                        {.out = d_out,
                         .input = d_x,
                         .accumulate = accumulate,
                         .gain = layer.weight.in(bucket.gradient),
                         .bias = layer.bias.in(bucket.gradient)});
}

Norm Layers::tensors_of(const Layer& layer, const BucketView& bucket, const Normed& normed) const {
  Norm norm{normed.input, normed.statistics, layer.weight.in(bucket.weights).to(at::kFloat)};
  if (norm_.gain_offset != 0) norm.gain = norm.gain.add(norm_.gain_offset);
  if (norm_.centred) norm.bias = layer.bias.in(bucket.weights).to(at::kFloat);
  return norm;
}

at::Tensor Layers::to_working(const at::Tensor& x) {
  return x.dtype() == working ? x : workspace.take(x.size(0), x.size(1), working).copy_(x);
}

}  // namespace twinstep::optimized
