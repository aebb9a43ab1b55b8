#include "optimized/backend/cpu/matmul.h"

#include "harness/contract/errors.h"
#include "optimized/backend/cpu/simd/gemm.h"

#include <ATen/Parallel.h>

namespace twinstep::optimized {
namespace {

constexpr int64_t kMultiplyAddsPerThread = 1 << 18;  // fewer are done before a thread wakes
constexpr int64_t kRowUnit = 6;                      // whole tiles on every SIMD target
constexpr int64_t kColumnUnit = 64;

bool has_products_in(at::ScalarType dtype) {
  return dtype == at::kFloat || (dtype == at::kBFloat16 && __builtin_cpu_supports("avx512bf16"));
}

// Each thread packs the rows of `a` and the columns of `b` of its own part of the output, so the
// best grid is the one with the squarest parts.
int64_t row_parts(int64_t m, int64_t n, int64_t threads) {
  int64_t best = 1;
  const auto packed = [&](int64_t parts) { return m / parts + n / (threads / parts); };
  for (int64_t parts = 2; parts <= threads; ++parts) {
    if (threads % parts == 0 && packed(parts) < packed(best)) best = parts;
  }
  return best;
}

// Where part `part` of `parts` begins.
int64_t boundary(int64_t size, int64_t unit, int64_t part, int64_t parts) {
  return std::min(size, at::divup(size, unit) * part / parts * unit);
}

simd::Operand operand_from(const at::Tensor& matrix, int64_t row, int64_t column) {
  const int64_t offset = row * matrix.stride(0) + column * matrix.stride(1);
  return {static_cast<const char*>(matrix.const_data_ptr()) + offset * matrix.element_size(),
          matrix.stride(0), matrix.stride(1)};
}

void highway_matmul(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                    bool accumulate) {
  const int64_t m = out.size(0);
  const int64_t n = out.size(1);
  const int64_t k = a.size(1);
  const int64_t threads =
      std::clamp<int64_t>(m * n * k / kMultiplyAddsPerThread, 1, at::get_num_threads());
  const int64_t down = row_parts(m, n, threads);
  const int64_t across = threads / down;
  at::parallel_for(0, threads, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const int64_t row = boundary(m, kRowUnit, part / across, down);
      const int64_t rows = boundary(m, kRowUnit, part / across + 1, down) - row;
      const int64_t column = boundary(n, kColumnUnit, part % across, across);
      const int64_t columns = boundary(n, kColumnUnit, part % across + 1, across) - column;
      if (rows == 0 || columns == 0) continue;
      simd::gemm({precision_of(a.scalar_type()), operand_from(a, row, 0),
                  operand_from(b, 0, column), out.data_ptr<float>() + row * out.stride(0) + column,
                  out.stride(0), rows, columns, k, accumulate});
    }
  });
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
