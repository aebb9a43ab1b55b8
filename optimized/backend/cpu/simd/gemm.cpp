#include "optimized/backend/cpu/simd/gemm.h"

#include "optimized/backend/cpu/simd/scratch.h"

#include <unistd.h>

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
// A transposed `a` is copied for this many tiles at once, so that most lanes of a vector are used.
constexpr int64_t kTilesOfA = 2;
constexpr int64_t kRowsOfA = kTilesOfA * kTileRows;
static_assert(kRowUnit % kRowsOfA == 0 && kColumnUnit % kTileColumns == 0);
static_assert(kPanelOfB <= kTileColumns * kPackedFloatsPerColumn);

// Copies [depth, width] with contiguous rows into panels of [words, kWidth].
template <typename Form, int64_t kWidth, typename T>
void pack_columns(Strided<const T> from, float* panels, int64_t panel_size, int64_t depth,
                  int64_t width) {
  constexpr int64_t kRowsAtOnce = 4;
  constexpr int64_t kRowsAhead = 8;
  // Whole vectors where the source has them; the next row overwrites the excess.
  constexpr int64_t kWhole = hwy::DivCeil(kWidth, kLanes) * kLanes;
  constexpr int64_t kLine = kLineFloats * sizeof(float) / sizeof(T);
  for (int64_t first = 0; first < depth; first += kRowsAtOnce) {
    const int64_t rows = std::min(kRowsAtOnce, depth - first);
    int64_t fetched = 0;
    for (int64_t j = 0; j < width; j += kWidth) {
      for (; fetched < std::min(j + kWidth, width); fetched += kLine) {
        for (int64_t i = 0; i < kRowsAtOnce; ++i) fetch(from.row(first + kRowsAhead + i) + fetched);
      }
      const Block panel{panels + j / kWidth * panel_size + words_in<Form>(first) * kWidth, kWidth};
      if (j + kWhole <= width && rows == kRowsAtOnce) {
        copy_across<Form>(from.from(first, j), panel, kRowsAtOnce, kWhole);
      } else {
        copy_across<Form>(from.from(first, j), panel, rows, std::min(kWidth, width - j));
      }
    }
  }
}

/// A block of `a` as the tiles read it: a panel for every kRowsOfA rows.
struct PanelsOfA {
  const float* data;
  int64_t panel_stride;
  int64_t row_stride;
  int64_t column_stride;
  bool in_place = false;

  const float* row(int64_t i) const {
    return data + i / kRowsOfA * panel_stride + i % kRowsOfA * row_stride;
  }
};

// Rows that lie whole pages apart all fall into one set of L1, which must then have ways for them
// and for `b`.
bool fit_in_l1(int64_t row_bytes) {
  static const int64_t ways = sysconf(_SC_LEVEL1_DCACHE_ASSOC);
  return row_bytes % 4096 != 0 || ways >= 2 * kTileRows;
}

// Keeps the orientation that the source has. Rows of whole words are read where they are.
template <typename Form, typename T>
PanelsOfA pack_a(const T* a, const Operand& layout, int64_t rows, int64_t depth) {
  constexpr int64_t kPanel = kTilesOfA * kPanelOfA;
  const bool has_words = sizeof(T) * Form::kElements == sizeof(float) &&
                         depth % Form::kElements == 0 && layout.row_stride % Form::kElements == 0 &&
                         reinterpret_cast<uintptr_t>(a) % sizeof(float) == 0;
  if (layout.column_stride == 1 && has_words && fit_in_l1(layout.row_stride * int{sizeof(T)})) {
    const int64_t stride = layout.row_stride / Form::kElements;
    return {reinterpret_cast<const float*>(a), kRowsOfA * stride, stride, 1, /*in_place=*/true};
  }
  float* packed = thread_scratch(hwy::DivCeil(rows, kRowsOfA) * kPanel);
  if (layout.column_stride != 1) {
    pack_columns<Form, kRowsOfA, T>({a, layout.column_stride}, packed, kPanel, depth, rows);
    return {packed, kPanel, 1, kRowsOfA};
  }
  copy_along<Form, const T>({a, layout.row_stride}, {packed, kPackedRow}, rows, depth);
  return {packed, kPanel, kPackedRow, 1};
}

// Into panels of [words, kTileColumns].
template <typename Form, typename T>
void pack_b(const T* b, const Operand& layout, float* packed, int64_t depth, int64_t columns) {
  if (layout.column_stride == 1) {
    pack_columns<Form, kTileColumns, T>({b, layout.row_stride}, packed, kPanelOfB, depth, columns);
    return;
  }
  for (int64_t j = 0; j < columns; j += kTileColumns) {
    transpose<Form, const T>({b + j * layout.column_stride, layout.column_stride},
                             {packed + j / kTileColumns * kPanelOfB, kTileColumns},
                             std::min(kTileColumns, columns - j), depth);
  }
}

/// Calls body(Form{}, T{}) with the form and the element type of operands of this precision.
template <typename Body>
void with_operands(Precision precision, const Body& body) {
  if (precision == Precision::bf16 && has_pairs()) return body(Pairs{}, hwy::bfloat16_t{});
  with_type(precision, [&](auto element) { body(Singles{}, element); });
}

int64_t run_elements_per_word(Precision precision) {
  return with_form(precision, []<typename Form>(Form) { return Form::kElements; });
}

template <typename T>
const T* element(const Operand& matrix, int64_t row, int64_t column) {
  return static_cast<const T*>(matrix.data) + row * matrix.row_stride +
         column * matrix.column_stride;
}

void run_pack_slab(const Gemm& slab, IndexRange columns, float* packed) {
  with_operands(slab.precision, [&]<typename Form, typename T>(Form, T) {
    pack_b<Form>(element<T>(slab.b, 0, columns.begin), slab.b,
                 packed + columns.begin / kTileColumns * kPanelOfB, slab.k,
                 columns.end - columns.begin);
  });
}

template <typename Form>
void multiply_panels(const Gemm& slab, const PanelsOfA& a, IndexRange rows, IndexRange columns,
                     const float* packed) {
  const int64_t count = rows.end - rows.begin;
  BlockProduct tile{.a_row_stride = a.row_stride,
                    .a_column_stride = a.column_stride,
                    .b_row_stride = kTileColumns,
                    .c_row_stride = slab.c_row_stride,
                    .k = words_in<Form>(slab.k),
                    .accumulate = slab.accumulate};
  const auto panel_of_b = [&](int64_t column) {
    return packed + column / kTileColumns * kPanelOfB;
  };
  for (int64_t block = columns.begin; block < columns.end; block += kBlockColumns) {
    const int64_t block_end = std::min(block + kBlockColumns, columns.end);
    const float* next_b = panel_of_b(block_end);
    const float* next_b_end = panel_of_b(std::min(block_end + kBlockColumns, columns.end));
    for (int64_t i = 0; i < count; i += kTileRows) {
      tile.a = a.row(i);
      tile.m = std::min(kTileRows, count - i);
      for (int64_t j = block; j < block_end; j += kTileColumns) {
        tile.b = panel_of_b(j);
        tile.c = slab.c + (rows.begin + i) * slab.c_row_stride + j;
        tile.bias = slab.bias == nullptr ? nullptr : slab.bias + j;
        tile.n = std::min(kTileColumns, block_end - j);
        // Rows of `a` that were not packed are cold at their first use, and so is each block of
        // `b`.
        tile.ahead = {};
        if (j == columns.begin && a.in_place && rows.begin + i + 2 * kTileRows <= slab.m) {
          tile.ahead = {a.row(i + kTileRows), a.row_stride, kLineFloats};
        } else if (next_b < next_b_end) {
          tile.ahead = {next_b, kLineFloats, kTileRows * kLineFloats};
          next_b += kTileRows * tile.k;
        }
        multiply_block<Form>(tile);
      }
    }
  }
}

void run_multiply_slab(const Gemm& slab, IndexRange rows, IndexRange columns, const float* packed) {
  with_operands(slab.precision, [&]<typename Form, typename T>(Form, T) {
    const PanelsOfA a =
        pack_a<Form>(element<T>(slab.a, rows.begin, 0), slab.a, rows.end - rows.begin, slab.k);
    multiply_panels<Form>(slab, a, rows, columns, packed);
  });
}

}  // namespace
}  // namespace twinstep::optimized::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace twinstep::optimized::simd {

HWY_EXPORT(run_elements_per_word);
int64_t elements_per_word(Precision precision) {
  return HWY_DYNAMIC_DISPATCH(run_elements_per_word)(precision);
}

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
