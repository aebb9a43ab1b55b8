// The register-blocked product under both the matrix product and attention.

#if defined(TWINSTEP_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TWINSTEP_TILE_INL_H
#undef TWINSTEP_TILE_INL_H
#else
#define TWINSTEP_TILE_INL_H
#endif

#include "optimized/backend/cpu/simd/vectors-inl.h"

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

/// c [m, n] = or += a [m, k] @ b [k, n], for operands that are in cache. `a` is read one element at
/// a time, so any strides do; the rows of `b` and `c` are contiguous.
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
  Lookahead ahead;
};

template <int64_t kRows, int64_t kVectors, typename Lanes>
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
        sums[r][v] = hn::MulAdd(a_element, b_row[v], sums[r][v]);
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

  const bool accumulate = p.accumulate;
  const int64_t c_row_stride = p.c_row_stride;
  HWY_UNROLL(6) for (int64_t r = 0; r < kRows; ++r) {
    HWY_UNROLL(4) for (int64_t v = 0; v < kVectors; ++v) {
      float* out = c + r * c_row_stride + v * kLanes;
      store(accumulate ? sums[r][v] + load(out, lanes) : sums[r][v], out, lanes);
    }
  }
}

// Rows [row, m): kRows at a time, then what is left with a smaller tile.
template <int64_t kRows>
void multiply_rows(const BlockProduct& p, int64_t row) {
  for (; row + kRows <= p.m; row += kRows) {
    int64_t column = 0;
    for (; column + kTileColumns <= p.n; column += kTileColumns) {
      multiply_tile<kRows, kTileVectors>(p, row, column, AllLanes{});
    }
    for (; column + kLanes <= p.n; column += kLanes) {
      multiply_tile<kRows, 1>(p, row, column, AllLanes{});
    }
    if (column < p.n) multiply_tile<kRows, 1>(p, row, column, FirstLanes{p.n - column});
  }
  if constexpr (kRows > 1) {
    if (row < p.m) multiply_rows<kRows - 1>(p, row);
  }
}

/// Returns the multiply-adds that it did.
inline int64_t multiply_block(const BlockProduct& p) {
  multiply_rows<kTileRows>(p, 0);
  return p.m * p.n * p.k;
}

/// to[j * to_stride + i] = from[i * from_stride + j], for i < rows and j < columns.
template <typename T>
void transpose(const T* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
               int64_t columns) {
  const hn::FixedTag<float, 4> four;
  const hn::Repartition<uint64_t, decltype(four)> pairs;
  const auto load_four = [&](const T* first) {
    if constexpr (std::is_same_v<T, float>) {
      return hn::LoadU(four, first);
    } else {
      return formats::PromoteTo(four, hn::LoadU(hn::Rebind<T, decltype(four)>(), first));
    }
  };
  const int64_t whole_rows = rows / 4 * 4;
  const int64_t whole_columns = columns / 4 * 4;
  for (int64_t j = 0; j < whole_columns; j += 4) {
    for (int64_t i = 0; i < whole_rows; i += 4) {
      const T* in = from + i * from_stride + j;
      const auto r0 = load_four(in);
      const auto r1 = load_four(in + from_stride);
      const auto r2 = load_four(in + 2 * from_stride);
      const auto r3 = load_four(in + 3 * from_stride);
      const auto store_two_columns = [&](auto of_01, auto of_23, float* out) {
        const auto top = hn::BitCast(pairs, of_01);
        const auto bottom = hn::BitCast(pairs, of_23);
        hn::StoreU(hn::BitCast(four, hn::InterleaveLower(pairs, top, bottom)), four, out);
        hn::StoreU(hn::BitCast(four, hn::InterleaveUpper(pairs, top, bottom)), four,
                   out + to_stride);
      };
      float* out = to + j * to_stride + i;
      store_two_columns(hn::InterleaveLower(four, r0, r1), hn::InterleaveLower(four, r2, r3), out);
      store_two_columns(hn::InterleaveUpper(four, r0, r1), hn::InterleaveUpper(four, r2, r3),
                        out + 2 * to_stride);
    }
  }
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j) {
      to[j * to_stride + i] = to_float(from[i * from_stride + j]);
    }
  }
}

}  // namespace twinstep::optimized::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
