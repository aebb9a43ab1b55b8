#pragma once

#include "optimized/model/layout.h"
#include "optimized/model/workspace.h"

namespace twinstep::optimized {

/// A bucket's working weights and, during backward, the buffer that its gradient is added to.
struct BucketView {
  at::Tensor weights;
  at::Tensor gradient;
};

/// A norm's output with what its backward needs.
struct Normed {
  at::Tensor input;
  at::Tensor statistics;
  at::Tensor output;
};

/// Linear layers and norms, forward and backward, with results in the workspace.
/// As in `Kernels`, `_w` marks the working precision, and all else is fp32.
class Layers {
 public:
  Layers(Backend& backend, at::ScalarType working, const NormSpec& norm)
      : kernels(backend.kernels()), workspace(backend), working(working), norm_(norm) {}

  /// out = or += x_w @ weight + bias
  void linear(const Layer& layer, const BucketView& bucket, const at::Tensor& x_w,
              const at::Tensor& out, bool accumulate = false);
  /// Adds to the layer's gradient, straight in the flat buffer, and returns the gradient of x.
  at::Tensor linear_backward(const Layer& layer, const BucketView& bucket, const at::Tensor& x_w,
                             const at::Tensor& d_out);

  /// Into `out`, or without it into a new matrix in the working precision.
  Normed norm(const Layer& layer, const BucketView& bucket, const at::Tensor& x,
              at::Tensor out = {});
  /// Adds to the layer's gradient. d_x = or += the gradient of x.
  void norm_backward(const Layer& layer, const BucketView& bucket, const Normed& normed,
                     const at::Tensor& d_out, const at::Tensor& d_x, bool accumulate);

  /// `x` itself, or a copy rounded to the working precision.
  at::Tensor to_working(const at::Tensor& x);

  Kernels& kernels;
  Workspace workspace;
  const at::ScalarType working;

 private:
  Norm tensors_of(const Layer& layer, const BucketView& bucket, const Normed& normed) const;

  NormSpec norm_;
};

}  // namespace twinstep::optimized
