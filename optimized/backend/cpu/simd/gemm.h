#pragma once

#include "harness/spec/precision.h"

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
  const float* bias = nullptr;  // [n], added to each row unless it accumulates
};

/// A word of 32 bits holds one element, or two where the processor multiplies bf16.
int64_t elements_per_word(Precision precision);

/// A product is done in slabs of `b` that are at most this many words deep.
inline constexpr int64_t kSlabDepth = 512;
inline constexpr int64_t kPackedFloatsPerColumn = kSlabDepth + 2;

/// Six rows of `a` stay in L1 while a block of this many columns of a slab streams from L2.
inline constexpr int64_t kBlockColumns = 128;

/// Ranges of rows and columns begin at multiples of these, which are whole tiles on every target.
inline constexpr int64_t kRowUnit = 12;
inline constexpr int64_t kColumnUnit = 64;

struct IndexRange {
  int64_t begin;
  int64_t end;
};

/// Packs some columns of the slab's `b`. Where the processor has no products for 16-bit operands,
/// they are widened as they are packed.
void pack_slab(const Gemm& slab, IndexRange columns, float* packed);

/// Computes a block of the slab's `c`, once those columns are packed.
void multiply_slab(const Gemm& slab, IndexRange rows, IndexRange columns, const float* packed);

}  // namespace twinstep::optimized::simd
