// The register-blocked product under both the matrix product and attention.

#if defined(TWINSTEP_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TWINSTEP_TILE_INL_H
#undef TWINSTEP_TILE_INL_H
#else
#define TWINSTEP_TILE_INL_H
#endif

#include "optimized/backend/cpu/simd/words-inl.h"

HWY_BEFORE_NAMESPACE();
namespace twinstep::optimized::simd::HWY_NAMESPACE {

// The sums of a tile fill most of the registers: 6 x 2 of 16, or 6 x 4 of AVX-512's 32.
inline constexpr int64_t kTileRows = 6;
inline constexpr int64_t kTileVectors = kLanes >= 16 ? 4 : 2;
inline constexpr int64_t kTileColumns = kTileVectors * kLanes;

inline constexpr int64_t kLineFloats = 16;

/// Memory that a later tile needs, fetched to L2 while this one computes: for every kLineFloats of
/// its depth, the kTileRows cache lines at first + i * stride, and then `first` advances.
struct Lookahead {
  const float* first = nullptr;
  int64_t stride = 0;
  int64_t advance = 0;
};

/// c [m, n] = or += a [m, k] @ b [k, n], for operands that are in cache. `a`, `b` and `k` are in
/// words. `a` is read one word at a time, so any strides do; the rows of `b` and `c` are
/// contiguous.
struct BlockProduct {
  const float* a;
  int64_t a_row_stride;
  int64_t a_column_stride;
  const float* b;
  int64_t b_row_stride;
  float* c;
  int64_t c_row_stride;
  int64_t m;
  int64_t n;
  int64_t k;
  bool accumulate;
  const float* bias = nullptr;  // [n], added to each row unless it accumulates
  Lookahead ahead;
};

template <typename Form, int64_t kRows, int64_t kVectors, typename Lanes>
HWY_NOINLINE void multiply_tile(const BlockProduct& p, int64_t row, int64_t column, Lanes lanes) {
  const float* a = p.a + row * p.a_row_stride;
  const float* b = p.b + column;
  float* c = p.c + row * p.c_row_stride + column;

  Vec sums[kRows][kVectors];
  HWY_UNROLL(6) for (int64_t r = 0; r < kRows; ++r) {
    HWY_UNROLL(4) for (int64_t j = 0; j < kVectors * kLanes; j += kLineFloats) {
      fetch(c + r * p.c_row_stride + j);
    }
    HWY_UNROLL(4) for (int64_t v = 0; v < kVectors; ++v) sums[r][v] = zeros();
  }
  const auto add_outer_product = [&]() __attribute__((always_inline)) {
    Vec b_row[kVectors];
    HWY_UNROLL(4) for (int64_t v = 0; v < kVectors; ++v) b_row[v] = load(b + v * kLanes, lanes);
    HWY_UNROLL(6) for (int64_t r = 0; r < kRows; ++r) {
      const Vec a_element = splat(a[r * p.a_row_stride]);
      HWY_UNROLL(4) for (int64_t v = 0; v < kVectors; ++v) {
        sums[r][v] = Form::mul_add(a_element, b_row[v], sums[r][v]);
      }
    }
    a += p.a_column_stride;
    b += p.b_row_stride;
  };
  int64_t left = p.k;
  if constexpr (kRows == kTileRows && kVectors == kTileVectors) {
    if (const float* ahead = p.ahead.first) {
      for (; left >= kLineFloats; left -= kLineFloats, ahead += p.ahead.advance) {
        HWY_UNROLL(6) for (int64_t i = 0; i < kTileRows; ++i) fetch(ahead + i * p.ahead.stride);
        HWY_UNROLL(4) for (int64_t i = 0; i < kLineFloats; ++i) add_outer_product();
      }
    }
  }
  HWY_UNROLL(2) for (; left > 0; --left) add_outer_product();

  const int64_t c_row_stride = p.c_row_stride;
  if (p.accumulate || p.bias != nullptr) {
    const float* term = p.accumulate ? c : p.bias + column;
    const int64_t stride = p.accumulate ? c_row_stride : 0;
    HWY_UNROLL(6) for (int64_t r = 0; r < kRows; ++r) {
      HWY_UNROLL(4)
      for (int64_t v = 0; v < kVectors; ++v)
        sums[r][v] += load(term + r * stride + v * kLanes, lanes);
    }
  }
  HWY_UNROLL(6) for (int64_t r = 0; r < kRows; ++r) {
    HWY_UNROLL(4)
    for (int64_t v = 0; v < kVectors; ++v)
      store(sums[r][v], c + r * c_row_stride + v * kLanes, lanes);
  }
}

// Rows [row, m): kRows at a time, then what is left with a smaller tile.
template <typename Form, int64_t kRows>
void multiply_rows(const BlockProduct& p, int64_t row) {
  for (; row + kRows <= p.m; row += kRows) {
    int64_t column = 0;
    for (; column + kTileColumns <= p.n; column += kTileColumns) {
      multiply_tile<Form, kRows, kTileVectors>(p, row, column, AllLanes{});
    }
    for (; column + kLanes <= p.n; column += kLanes) {
      multiply_tile<Form, kRows, 1>(p, row, column, AllLanes{});
    }
    if (column < p.n) multiply_tile<Form, kRows, 1>(p, row, column, FirstLanes{p.n - column});
  }
  if constexpr (kRows > 1) {
    if (row < p.m) multiply_rows<Form, kRows - 1>(p, row);
  }
}

template <typename Form>
void multiply_block(const BlockProduct& p) {
  multiply_rows<Form, kTileRows>(p, 0);
}

}  // namespace twinstep::optimized::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
