#pragma once

#include <ATen/core/Tensor.h>

#include <c10/util/TypeCast.h>

namespace twinstep::optimized {

/// A matrix as column-major BLAS takes it.
struct BlasOperand {
  const void* data;
  bool transposed;
  int leading_dimension;
};

/// The arguments of gemm: c [m, n] = op(a) [m, k] @ op(b) [k, n], all column-major.
struct BlasCall {
  int m;
  int n;
  int k;
  BlasOperand a;
  BlasOperand b;
  float* c;
  int c_leading_dimension;
};

/// For out = a @ b, where `out` is contiguous and the operands are contiguous or transposed.
/// Read by columns, a row-major matrix is its own transpose, so BLAS is asked for b^T @ a^T.
inline BlasCall blas_call_for(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b) {
  const auto size = [](const at::Tensor& matrix, int dimension) {
    return c10::checked_convert<int>(matrix.size(dimension), "a BLAS dimension");
  };
  const auto operand = [&](const at::Tensor& matrix) {
    const bool by_rows = matrix.is_contiguous();
    TORCH_CHECK(by_rows || matrix.t().is_contiguous(), "matmul: an operand has gaps");
    return BlasOperand{matrix.const_data_ptr(), !by_rows, size(matrix, by_rows ? 1 : 0)};
  };
  TORCH_CHECK(out.is_contiguous(), "matmul: the output is not contiguous");
  return {size(out, 1), size(out, 0),          size(a, 1),  operand(b),
          operand(a),   out.data_ptr<float>(), size(out, 1)};
}

}  // namespace twinstep::optimized
