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

// A cache line more than they need, so that rows and panels do not all fall into one cache set.
constexpr int64_t kPackedRow = kSlabDepth + 16;
constexpr int64_t kPanelOfA = kTileRows * kPackedRow;
constexpr int64_t kPanelOfB = kTileColumns * kSlabDepth + 16;
static_assert(kRowUnit % kTileRows == 0 && kColumnUnit % kTileColumns == 0);
static_assert(kPanelOfB <= kTileColumns * kPackedFloatsPerColumn);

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

/// A block of `a` as the tiles read it: a panel for every kTileRows rows.
struct PanelsOfA {
  const float* data;
  int64_t panel_stride;
  int64_t row_stride;
  int64_t column_stride;
  bool in_place = false;
};

// Keeps the orientation that the source has. Rows of fp32 are read where they are, unless they lie
// whole pages apart, and would all fall into one cache set.
template <typename T>
PanelsOfA pack_a(const T* a, const Operand& layout, float* packed, int64_t rows, int64_t depth) {
  if (layout.column_stride != 1) {
    pack_columns<kTileRows>(a, layout.column_stride, packed, kPanelOfA, depth, rows);
    return {packed, kPanelOfA, 1, kTileRows};
  }
  if constexpr (std::is_same_v<T, float>) {
    if (layout.row_stride % 1024 != 0) {
      return {a, kTileRows * layout.row_stride, layout.row_stride, 1, /*in_place=*/true};
    }
  }
  for (int64_t i = 0; i < rows; ++i) {
    convert(a + i * layout.row_stride, packed + i * kPackedRow, depth);
  }
  return {packed, kPanelOfA, kPackedRow, 1};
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

template <typename T>
const T* element(const Operand& matrix, int64_t row, int64_t column) {
  return static_cast<const T*>(matrix.data) + row * matrix.row_stride +
         column * matrix.column_stride;
}

void run_pack_slab(const Gemm& slab, IndexRange columns, float* packed) {
  with_type(slab.precision, [&]<typename T>(T) {
    pack_b(element<T>(slab.b, 0, columns.begin), slab.b,
           packed + columns.begin / kTileColumns * kPanelOfB, slab.k, columns.end - columns.begin);
  });
}

void run_multiply_slab(const Gemm& slab, IndexRange rows, IndexRange columns, const float* packed) {
  const int64_t count = rows.end - rows.begin;
  PanelsOfA a{};
  with_type(slab.precision, [&]<typename T>(T) {
    float* scratch = thread_scratch(hwy::DivCeil(count, kTileRows) * kPanelOfA);
    a = pack_a(element<T>(slab.a, rows.begin, 0), slab.a, scratch, count, slab.k);
  });

  BlockProduct tile{.a_row_stride = a.row_stride,
                    .a_column_stride = a.column_stride,
                    .b_row_stride = kTileColumns,
                    .c_row_stride = slab.c_row_stride,
                    .k = slab.k,
                    .accumulate = slab.accumulate};
  const auto panel_of_b = [&](int64_t column) {
    return packed + column / kTileColumns * kPanelOfB;
  };
  for (int64_t block = columns.begin; block < columns.end; block += kBlockColumns) {
    const int64_t block_end = std::min(block + kBlockColumns, columns.end);
    const float* next_b = panel_of_b(block_end);
    const float* next_b_end = panel_of_b(std::min(block_end + kBlockColumns, columns.end));
    for (int64_t i = 0; i < count; i += kTileRows) {
      tile.a = a.data + i / kTileRows * a.panel_stride;
      tile.m = std::min(kTileRows, count - i);
      for (int64_t j = block; j < block_end; j += kTileColumns) {
        tile.b = panel_of_b(j);
        tile.c = slab.c + (rows.begin + i) * slab.c_row_stride + j;
        tile.n = std::min(kTileColumns, block_end - j);
        // Rows of `a` that were not packed are cold at their first use, and so is each block of
        // `b`.
        tile.ahead = {};
        if (j == columns.begin && a.in_place && rows.begin + i + 2 * kTileRows <= slab.m) {
          tile.ahead = {tile.a + a.panel_stride, a.row_stride, kLineFloats};
        } else if (next_b < next_b_end) {
          tile.ahead = {next_b, kLineFloats, kTileRows * kLineFloats};
          next_b += kTileRows * slab.k;
        }
        multiply_block(tile);
      }
    }
  }
}

}  // namespace
}  // namespace twinstep::optimized::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace twinstep::optimized::simd {

HWY_EXPORT(run_pack_slab);
void pack_slab(const Gemm& slab, IndexRange columns, float* packed) {
  HWY_DYNAMIC_DISPATCH(run_pack_slab)(slab, columns, packed);
}

HWY_EXPORT(run_multiply_slab);
void multiply_slab(const Gemm& slab, IndexRange rows, IndexRange columns, const float* packed) {
  HWY_DYNAMIC_DISPATCH(run_multiply_slab)(slab, rows, columns, packed);
}

}  // namespace twinstep::optimized::simd
#endif
