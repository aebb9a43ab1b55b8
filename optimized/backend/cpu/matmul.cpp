#include "optimized/backend/cpu/matmul.h"

#include "harness/io/errors.h"

#include <cpuid.h>

namespace twinstep::optimized {
namespace {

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

bool has_amx() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;  // NOLINT(readability-isolate-declaration)
  constexpr unsigned kAmxBf16 = 1U << 22;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 && (edx & kAmxBf16) != 0;
}

}  // namespace

at::ScalarType product_dtype(at::ScalarType dtype) {
  return dtype == at::kBFloat16 && __builtin_cpu_supports("avx512bf16") ? dtype : at::kFloat;
}

MatmulLibrary choose_matmul(MatmulLibrary requested, at::ScalarType dtype) {
  if (requested == MatmulLibrary::onednn && !has_onednn()) {
    throw RunError("this build has no oneDNN; set matmul = \"auto\"");
  }
  if (requested != MatmulLibrary::automatic) return requested;
  // Our kernel is ahead on vectors (docs/measurements.md), but has no use for AMX's tiles.
  static const bool amx = has_amx();  // a virtual machine is slow to answer
  const bool on_tiles = amx && product_dtype(dtype) != at::kFloat;
  return has_onednn() && on_tiles ? MatmulLibrary::onednn : MatmulLibrary::highway;
}

void cpu_matmul(MatmulLibrary requested, const at::Tensor& out, const at::Tensor& a,
                const at::Tensor& b, bool accumulate) {
  if (a.numel() == 0 || b.numel() == 0) {
    if (!accumulate) out.zero_();
    return;
  }
  const MatmulLibrary library = choose_matmul(requested, a.scalar_type());
  if (library == MatmulLibrary::highway) {
    highway_matmul(out, a, b, accumulate);
    return;
  }
  const at::ScalarType dtype = product_dtype(a.scalar_type());
  const auto multiply = library == MatmulLibrary::onednn ? onednn_matmul : libtorch_matmul;
  multiply(out, a.to(dtype), b.to(dtype), accumulate);
}

}  // namespace twinstep::optimized
