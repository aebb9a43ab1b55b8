#pragma once

#include "harness/contract/precision.h"

#include <cstdint>

namespace twinstep::optimized::simd {

/// A matrix in the working precision. One of its strides is 1.
struct Operand {
  const void* data;
  int64_t row_stride;
  int64_t column_stride;
};

/// c [m, n] = or += a [m, k] @ b [k, n], with k > 0. Sums and `c` are fp32.
struct Gemm {
  Precision precision;
  Operand a;
  Operand b;
  float* c;
  int64_t c_row_stride;
  int64_t m;
  int64_t n;
  int64_t k;
  bool accumulate;
};

/// Runs on the calling thread. 16-bit operands are widened as they are packed, so it is as fast
/// with them on a processor that has no 16-bit products.
void gemm(const Gemm& product);

}  // namespace twinstep::optimized::simd
