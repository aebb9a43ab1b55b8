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

/// A block of `a` as the tiles read it: a panel for every kTileRows rows.
struct PanelsOfA {
  const float* data;
  int64_t panel_stride;
  int64_t row_stride;
  int64_t column_stride;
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
    if (layout.row_stride % 1024 != 0)
      return {a, kTileRows * layout.row_stride, layout.row_stride, 1};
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

/// Asks for a block of memory a few cache lines at a time. Packing would otherwise wait for it:
/// its rows are too short and too far apart for the processor to see them coming.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const void* first, int64_t rows, int64_t row_bytes, int64_t stride_bytes)
      : row_(static_cast<const char*>(first)),
        rows_(rows),
        row_bytes_(row_bytes),
        stride_bytes_(stride_bytes) {}

  int64_t lines() const { return rows_ * hwy::DivCeil(row_bytes_, kLine); }

  void advance(int64_t lines) {
    for (; lines > 0 && rows_ > 0; --lines) {
      __builtin_prefetch(row_ + offset_, /*rw=*/0, /*locality=*/1);
      offset_ += kLine;
      if (offset_ < row_bytes_) continue;
      offset_ = 0;
      row_ += --rows_ > 0 ? stride_bytes_ : 0;
    }
  }

 private:
  static constexpr int64_t kLine = 64;

  const char* row_ = nullptr;
  int64_t rows_ = 0;
  int64_t row_bytes_ = 0;
  int64_t stride_bytes_ = 0;
  int64_t offset_ = 0;
};

template <typename T>
Prefetcher prefetcher_for(const T* first, const Operand& layout, int64_t rows, int64_t columns) {
  constexpr int64_t kSize = sizeof(T);
  if (layout.column_stride == 1) return {first, rows, columns * kSize, layout.row_stride * kSize};
  return {first, columns, rows * kSize, layout.column_stride * kSize};
}

// One packed block of `a` times one of `b`.
void multiply_packed(const BlockProduct& block, int64_t a_panel_stride, Prefetcher next) {
  const int64_t tiles = hwy::DivCeil(block.m, kTileRows) * hwy::DivCeil(block.n, kTileColumns);
  const int64_t lines_per_tile = hwy::DivCeil(next.lines(), tiles);
  BlockProduct tile = block;
  for (int64_t i = 0; i < block.m; i += kTileRows) {
    tile.a = block.a + i / kTileRows * a_panel_stride;
    tile.m = std::min(kTileRows, block.m - i);
    for (int64_t j = 0; j < block.n; j += kTileColumns) {
      tile.b = block.b + j / kTileColumns * kPanelOfB;
      tile.c = block.c + i * block.c_row_stride + j;
      tile.n = std::min(kTileColumns, block.n - j);
      next.advance(lines_per_tile);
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
  const int64_t block_rows = even_block(p.m, kBlockRows, kTileRows);
  const int64_t block_depth = even_block(p.k, kDepth, 16);

  for (int64_t i = 0; i < p.m; i += block_rows) {
    const int64_t rows = std::min(block_rows, p.m - i);
    for (int64_t k = 0; k < p.k; k += block_depth) {
      const int64_t depth = std::min(block_depth, p.k - k);
      const PanelsOfA a = pack_a(element(p.a, i, k), p.a, packed_a, rows, depth);
      for (int64_t j = 0; j < p.n; j += kBlockColumns) {
        const int64_t columns = std::min(kBlockColumns, p.n - j);
        pack_b(element(p.b, k, j), p.b, packed_b, depth, columns);
        const int64_t next = j + kBlockColumns;
        Prefetcher next_block;
        if (next < p.n) {
          next_block = prefetcher_for(element(p.b, k, next), p.b, depth,
                                      std::min(kBlockColumns, p.n - next));
        } else if (k + depth < p.k) {
          next_block =
              prefetcher_for(element(p.b, k + depth, 0), p.b, std::min(depth, p.k - k - depth),
                             std::min(kBlockColumns, p.n));
        }
        multiply_packed({.a = a.data,
                         .a_row_stride = a.row_stride,
                         .a_column_stride = a.column_stride,
                         .b = packed_b,
                         .b_row_stride = kTileColumns,
                         .c = p.c + i * p.c_row_stride + j,
                         .c_row_stride = p.c_row_stride,
                         .m = rows,
                         .n = columns,
                         .k = depth,
                         .accumulate = p.accumulate || k > 0},
                        a.panel_stride, next_block);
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
