#pragma once

#include <ATen/core/Tensor.h>

#include <c10/util/TypeCast.h>

namespace twinstep::optimized::gpu {

/// A matrix as column-major BLAS takes it.
struct BlasMatrix {
  void* data;
  at::ScalarType dtype;
  bool transposed;
  int leading_dimension;

  /// Only then may cuBLAS choose its fastest kernels.
  bool is_aligned() const {
    return (reinterpret_cast<uintptr_t>(data) | leading_dimension * c10::elementSize(dtype)) % 16 ==
           0;
  }
};

/// The arguments of gemm: c [m, n] = or += op(a) [m, k] @ op(b) [k, n], with sums in fp32.
struct BlasCall {
  int m;
  int n;
  int k;
  BlasMatrix a;
  BlasMatrix b;
  BlasMatrix c;
  bool accumulate;
};

/// For out = a @ b, where the rows of `out`, and the rows or the columns of each operand, are
/// contiguous. Read by columns, a row-major matrix is its own transpose, so BLAS is asked for
/// b^T @ a^T.
inline BlasCall blas_call_for(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                              bool accumulate) {
  const auto as_int = [](int64_t size) { return c10::checked_convert<int>(size, "a BLAS size"); };
  const auto matrix = [&](const at::Tensor& x) {
    // The stride of a dimension of size 1 can be anything.
    const bool by_rows = x.size(1) == 1 || x.stride(1) == 1;
    const at::Tensor rows = by_rows ? x : x.t();
    TORCH_CHECK(by_rows || x.size(0) == 1 || x.stride(0) == 1, "matmul: a matrix has gaps");
    return BlasMatrix{x.data_ptr(), x.scalar_type(), !by_rows,
                      as_int(std::max(rows.stride(0), rows.size(1)))};
  };
  const BlasCall call{as_int(out.size(1)), as_int(out.size(0)), as_int(a.size(1)), matrix(b),
                      matrix(a),           matrix(out),         accumulate};
  TORCH_CHECK(!call.c.transposed, "matmul: the output is transposed");
  return call;
}

}  // namespace twinstep::optimized::gpu
