#include "optimized/backend/cpu/plain_kernels.h"

#include "optimized/backend/cpu/matmul.h"

namespace twinstep::optimized {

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

}  // namespace twinstep::optimized
