#include "optimized/backend/cpu/plain_kernels.h"

#include "optimized/backend/cpu/matmul.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/linalg_vector_norm.h>

namespace twinstep::optimized {
namespace {

double sum_of_squares(const at::Tensor& values) {
  return std::pow(at::linalg_vector_norm(values, 2, {}, false, at::kDouble).item<double>(), 2);
}

}  // namespace

void PlainKernels::matmul(const at::Tensor& out, const at::Tensor& a_w, const at::Tensor& b_w,
                          bool accumulate) {
  cpu_matmul(library_, out, a_w, b_w, accumulate);
  tally(FlopCount(out.numel()) * a_w.size(1));
}

std::string PlainKernels::matmul_library(at::ScalarType dtype) const {
  return name_of(choose_matmul(library_, dtype));
}

at::Tensor PlainKernels::fused_attention(const Attention& spec, const at::Tensor& q,
                                         const at::Tensor& k, const at::Tensor& v) {
  TORCH_CHECK(q.size(2) % 8 == 0 && k.sizes() == q.sizes() && v.is_contiguous(),
              "fused_attention: a GPU's operator would refuse these operands");
  const at::ScalarType dtype = product_dtype(q.scalar_type());
  return TorchKernels::fused_attention(spec, q.to(dtype), k.to(dtype), v.to(dtype)).to(q.dtype());
}

void PlainStepKernels::run(Pass pass, std::span<const StepSlice> chunks,
                           const StepCoefficients& coefficients, Precision working,
                           std::span<SquaredNorms> sums) {
  const StepCoefficients& c = coefficients;
  for (size_t i = 0; i < chunks.size(); ++i) {
    const StepSlice& slice = chunks[i];
    const auto tensor = [&](void* data, at::ScalarType dtype = at::kFloat) {
      return at::from_blob(data, {slice.size}, dtype);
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
