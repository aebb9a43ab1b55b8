#pragma once

#include "optimized/model/activation_plan.h"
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

/// Linear layers and norms, forward and backward, with results in the workspace. `Kernels` says
/// which dtype each tensor has.
class Layers {
 public:
  Layers(Backend& backend, Kernels& own_kernels, const TrainingSpec& spec)
      : kernels(own_kernels), workspace(backend), plan(spec), norm_(spec.model.norm) {}

  /// New matrices, not initialised.
  at::Tensor new_activations(int64_t rows, int64_t columns) {
    return workspace.take(rows, columns, plan.activations());
  }
  at::Tensor new_working(int64_t rows, int64_t columns) {
    return workspace.take(rows, columns, plan.working());
  }
  /// `x` itself, or a copy rounded to the working precision.
  at::Tensor to_working(const at::Tensor& x);

  /// out = x_w @ weight + bias
  void linear(const Layer& layer, const BucketView& bucket, const at::Tensor& x_w,
              const at::Tensor& out);
  /// Adds to the layer's gradient, straight in the flat buffer, and returns the gradient of x.
  at::Tensor linear_backward(const Layer& layer, const BucketView& bucket, const at::Tensor& x_w,
                             const at::Tensor& d_out);

  /// As Kernels::norm: into `out`, or without it into a new matrix in the working precision.
  Normed norm(const Layer& layer, const BucketView& bucket, const at::Tensor& x,
              const Residual& terms = {}, at::Tensor out = {});
  /// Adds to the layer's gradient, which `d` leaves out.
  void norm_backward(const Layer& layer, const BucketView& bucket, const Normed& normed,
                     NormGradients d);
  Norm norm_of(const Layer& layer, const BucketView& bucket, const Normed& normed) const;

  Kernels& kernels;
  Workspace workspace;
  const ActivationPlan plan;

 private:
  NormSpec norm_;
};

}  // namespace twinstep::optimized
