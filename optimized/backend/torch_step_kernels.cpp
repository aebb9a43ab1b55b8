#include "optimized/backend/torch_step_kernels.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/linalg_vector_norm.h>

namespace twinstep::optimized {
namespace {

double sum_of_squares(const at::Tensor& values) {
  return std::pow(at::linalg_vector_norm(values, 2, {}, false, at::kDouble).item<double>(), 2);
}

}  // namespace

void TorchStepKernels::run(Pass pass, std::span<const StepSlice> chunks,
                           const StepCoefficients& coefficients, Precision working,
                           std::span<SquaredNorms> sums) {
  const StepCoefficients& c = coefficients;
  for (size_t i = 0; i < chunks.size(); ++i) {
    const StepSlice& slice = chunks[i];
    const auto tensor = [&](void* data, at::ScalarType dtype = at::kFloat) {
      return at::from_blob(data, {slice.size}, at::TensorOptions(dtype).device(device_));
    };
    const at::Tensor w = tensor(slice.w);
    const at::Tensor m = tensor(slice.m);
    const at::Tensor v = tensor(slice.v);
    const at::Tensor g = tensor(slice.gradient);
    if (pass == Pass::gradient_squares) {
      sums[i].u = sum_of_squares(g);
    } else if (pass == Pass::advance_moments) {
      g.mul_(c.gradient_scale);
      m.mul_(c.beta1).add_(g, c.m_rate);
      v.mul_(c.beta2).addcmul_(g, g, c.v_rate);
      g.copy_(m.mul(c.m_scale).div_(v.mul(c.v_scale).sqrt_().add_(c.eps)).add_(w, slice.decay));
      sums[i] = {sum_of_squares(w), sum_of_squares(g)};
    } else {
      w.sub_(g, slice.step_size);
      if (slice.working != nullptr) tensor(slice.working, dtype_of(working)).copy_(w);
    }
  }
}

}  // namespace twinstep::optimized
