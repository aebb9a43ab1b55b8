#include "optimized/backend/cpu/matmul.h"

#include "harness/contract/errors.h"

namespace twinstep::optimized {
namespace {

bool has_products_in(at::ScalarType dtype) {
  return dtype == at::kFloat || (dtype == at::kBFloat16 && __builtin_cpu_supports("avx512bf16"));
}

void libtorch_matmul(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                     bool accumulate) {
  if (a.dtype() == at::kFloat) {
    out.addmm_(a, b, /*beta=*/accumulate ? 1 : 0);
  } else if (accumulate) {
    out.add_(a.mm(b));  // on the CPU, LibTorch's 16-bit products have a 16-bit result
  } else {
    out.copy_(a.mm(b));
  }
}

}  // namespace

MatmulLibrary choose_matmul(MatmulLibrary requested, at::ScalarType dtype) {
  if (requested == MatmulLibrary::onednn && !has_onednn()) {
    throw RunError("this build has no oneDNN; set matmul = \"auto\"");
  }
  if (requested != MatmulLibrary::automatic) return requested;
  // Below AVX-512 our kernel is ahead of oneDNN (docs/performance.md).
  const bool wide = __builtin_cpu_supports("avx512f");
  return has_onednn() && wide && has_products_in(dtype) ? MatmulLibrary::onednn
                                                        : MatmulLibrary::highway;
}

void cpu_matmul(MatmulLibrary library, const at::Tensor& out, const at::Tensor& a,
                const at::Tensor& b, bool accumulate) {
  if (library == MatmulLibrary::highway) {
    highway_matmul(out, a, b, accumulate);
    return;
  }
  const at::ScalarType dtype = has_products_in(a.scalar_type()) ? a.scalar_type() : at::kFloat;
  const auto multiply = library == MatmulLibrary::onednn ? onednn_matmul : libtorch_matmul;
  multiply(out, a.to(dtype), b.to(dtype), accumulate);
}

}  // namespace twinstep::optimized
