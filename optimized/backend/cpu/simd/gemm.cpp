#include "optimized/backend/cpu/simd/gemm.h"

#include "optimized/backend/cpu/simd/scratch.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimized/backend/cpu/simd/gemm.cpp"
#include <hwy/foreach_target.h>

#include "optimized/backend/cpu/simd/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace twinstep::optimized::simd::HWY_NAMESPACE {
namespace {

// Six rows of `a` stay in L1 while a block of `b` streams from L2; a block of `a` waits in L3.
constexpr int64_t kDepth = 512;
constexpr int64_t kBlockRows = 256 * kTileRows;
constexpr int64_t kBlockColumns = 128;

// A cache line more than they need, so that rows and panels do not all fall into one cache set.
constexpr int64_t kPackedRow = kDepth + 16;
constexpr int64_t kPanelOfA = kTileRows * kPackedRow;
constexpr int64_t kPanelOfB = kTileColumns * kDepth + 16;
constexpr int64_t kPackedA = kBlockRows / kTileRows * kPanelOfA;
constexpr int64_t kPackedB = kBlockColumns / kTileColumns * kPanelOfB;

/// The size of the fewest equal blocks of at most `limit` that cover `size`, in whole `unit`s.
int64_t even_block(int64_t size, int64_t limit, int64_t unit) {
  return hwy::DivCeil(hwy::DivCeil(size, hwy::DivCeil(size, limit)), unit) * unit;
}

// Copies [depth, width] with contiguous rows into panels of [depth, kWidth].
template <int64_t kWidth, typename T>
void pack_columns(const T* from, int64_t stride, float* panels, int64_t panel_size, int64_t depth,
                  int64_t width) {
  constexpr int64_t kRowsAtOnce = 16;  // whole cache lines are read and written
  for (int64_t first = 0; first < depth; first += kRowsAtOnce) {
    const int64_t last = std::min(first + kRowsAtOnce, depth);
    for (int64_t j = 0; j < width; j += kWidth) {
      float* panel = panels + j / kWidth * panel_size;
      for (int64_t i = first; i < last; ++i) {
        // Whole vectors where the source has them; the next row overwrites the excess.
        constexpr int64_t kWhole = hwy::DivCeil(kWidth, kLanes) * kLanes;
        if (j + kWhole <= width) {
          convert(from + i * stride + j, panel + i * kWidth, kWhole);
        } else {
          convert(from + i * stride + j, panel + i * kWidth, std::min(kWidth, width - j));
        }
      }
    }
  }
}

// Into panels of kTileRows rows, in the orientation that the source has.
template <typename T>
void pack_a(const T* a, const Operand& layout, float* packed, int64_t rows, int64_t depth) {
  if (layout.column_stride != 1) {
    pack_columns<kTileRows>(a, layout.column_stride, packed, kPanelOfA, depth, rows);
    return;
  }
  for (int64_t i = 0; i < rows; ++i) {
    convert(a + i * layout.row_stride, packed + i * kPackedRow, depth);
  }
}

// Into panels of [depth, kTileColumns].
template <typename T>
void pack_b(const T* b, const Operand& layout, float* packed, int64_t depth, int64_t columns) {
  if (layout.column_stride == 1) {
    pack_columns<kTileColumns>(b, layout.row_stride, packed, kPanelOfB, depth, columns);
    return;
  }
  constexpr int64_t kColumnsAtOnce = std::min<int64_t>(kTileColumns, 8);  // the ways of an L1 set
  for (int64_t j = 0; j < columns; j += kColumnsAtOnce) {
    transpose(b + j * layout.column_stride, layout.column_stride,
              packed + j / kTileColumns * kPanelOfB + j % kTileColumns, kTileColumns,
              std::min(kColumnsAtOnce, columns - j), depth);
  }
}

// One packed block of `a` times one of `b`.
void multiply_packed(const BlockProduct& block) {
  BlockProduct tile = block;
  for (int64_t i = 0; i < block.m; i += kTileRows) {
    tile.a = block.a + i / kTileRows * kPanelOfA;
    tile.m = std::min(kTileRows, block.m - i);
    for (int64_t j = 0; j < block.n; j += kTileColumns) {
      tile.b = block.b + j / kTileColumns * kPanelOfB;
      tile.c = block.c + i * block.c_row_stride + j;
      tile.n = std::min(kTileColumns, block.n - j);
      multiply_block(tile);
    }
  }
}

template <typename T>
void gemm_of(const Gemm& p) {
  const auto element = [](const Operand& matrix, int64_t row, int64_t column) {
    return static_cast<const T*>(matrix.data) + row * matrix.row_stride +
           column * matrix.column_stride;
  };
  float* packed_a = thread_scratch(kPackedA + kPackedB);
  float* packed_b = packed_a + kPackedA;
  const bool a_by_rows = p.a.column_stride == 1;
  const int64_t block_rows = even_block(p.m, kBlockRows, kTileRows);
  const int64_t block_depth = even_block(p.k, kDepth, 16);

  for (int64_t i = 0; i < p.m; i += block_rows) {
    const int64_t rows = std::min(block_rows, p.m - i);
    for (int64_t k = 0; k < p.k; k += block_depth) {
      const int64_t depth = std::min(block_depth, p.k - k);
      pack_a(element(p.a, i, k), p.a, packed_a, rows, depth);
      for (int64_t j = 0; j < p.n; j += kBlockColumns) {
        const int64_t columns = std::min(kBlockColumns, p.n - j);
        pack_b(element(p.b, k, j), p.b, packed_b, depth, columns);
        multiply_packed({.a = packed_a,
                         .a_row_stride = a_by_rows ? kPackedRow : 1,
                         .a_column_stride = a_by_rows ? 1 : kTileRows,
                         .b = packed_b,
                         .b_row_stride = kTileColumns,
                         .c = p.c + i * p.c_row_stride + j,
                         .c_row_stride = p.c_row_stride,
                         .m = rows,
                         .n = columns,
                         .k = depth,
                         .accumulate = p.accumulate || k > 0});
      }
    }
  }
}

void run_gemm(const Gemm& product) {
  with_type(product.precision, [&]<typename T>(T) { gemm_of<T>(product); });
}

}  // namespace
}  // namespace twinstep::optimized::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace twinstep::optimized::simd {

HWY_EXPORT(run_gemm);
void gemm(const Gemm& product) { HWY_DYNAMIC_DISPATCH(run_gemm)(product); }

}  // namespace twinstep::optimized::simd
#endif
