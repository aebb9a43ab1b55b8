#include "optimized/backend/cpu/matmul.h"
#include "optimized/backend/cpu/share_out.h"
#include "optimized/backend/cpu/simd/gemm.h"
#include "optimized/backend/cpu/simd/scratch.h"

namespace twinstep::optimized {
namespace {

using simd::IndexRange;
using simd::kColumnUnit;
using simd::kRowUnit;

constexpr int64_t kMultiplyAddsPerThread = 1 << 18;  // less takes less time than waking a thread
constexpr int64_t kSlabColumns = 1024;               // so that a packed slab fits in L3
constexpr int64_t kMostRows = 20 * kRowUnit;         // of a task
constexpr int64_t kFewestRows = kRowUnit;
constexpr int64_t kRowsInL2 = 4 * kRowUnit;  // as fp32, they fit in L2 beside a block of `b`
constexpr int64_t kSmallOperand = 1 << 20;   // elements

/// The size of the fewest equal blocks of at most `limit` that cover `size`, in whole `unit`s.
int64_t even_block(int64_t size, int64_t limit, int64_t unit) {
  return at::divup(at::divup(size, at::divup(size, limit)), unit) * unit;
}

simd::Operand operand_from(const at::Tensor& matrix, int64_t row, int64_t column) {
  const int64_t offset = row * matrix.stride(0) + column * matrix.stride(1);
  return {static_cast<const char*>(matrix.const_data_ptr()) + offset * matrix.element_size(),
          matrix.stride(0), matrix.stride(1)};
}

// Tasks shrink towards the end, from `most` to `fewest` in whole `unit`s, so that the threads
// finish together.
std::vector<IndexRange> shrinking_tasks(int64_t size, int64_t threads, int64_t unit, int64_t fewest,
                                        int64_t most) {
  std::vector<IndexRange> tasks;
  for (int64_t begin = 0; begin < size; begin = tasks.back().end) {
    const int64_t share = threads == 1 ? most : (size - begin) / (2 * threads) / unit * unit;
    tasks.push_back({begin, std::min(size, begin + std::clamp(share, fewest, most))});
  }
  return tasks;
}

int64_t threads_for(int64_t multiply_adds) {
  return std::clamp<int64_t>(multiply_adds / kMultiplyAddsPerThread, 1, at::get_num_threads());
}

float* room_for_a_slab() {
  thread_local const auto memory = simd::aligned_zeros(kSlabColumns * simd::kPackedFloatsPerColumn);
  return memory.get();
}

// All threads pack the slab, and then share out the rows.
void multiply_together(const simd::Gemm& slab) {
  float* packed = room_for_a_slab();
  const int64_t threads = threads_for(slab.m * slab.n * slab.k);
  const auto columns = [&](int64_t part, int64_t width) {
    return IndexRange{part * width, std::min(slab.n, (part + 1) * width)};
  };
  share_out(at::divup(slab.n, kColumnUnit), threads,
            [&](int64_t part) { simd::pack_slab(slab, columns(part, kColumnUnit), packed); });

  // Columns are split too only where there are not enough rows for all threads.
  const int64_t width =
      even_block(slab.n, at::divup(slab.n, at::divup(threads * kRowsInL2, slab.m)), kColumnUnit);
  const int64_t across = at::divup(slab.n, width);
  const std::vector<IndexRange> rows =
      shrinking_tasks(slab.m, at::divup(threads, across), kRowUnit, kFewestRows, kMostRows);
  share_out(std::ssize(rows) * across, threads, [&](int64_t task) {
    simd::multiply_slab(slab, rows[task / across], columns(task % across, width), packed);
  });
}

// The slab is one block, and stays in this thread's L2 while all of `a` streams past it.
void multiply_alone(const simd::Gemm& slab) {
  float* packed = room_for_a_slab();
  simd::pack_slab(slab, {0, slab.n}, packed);
  for (int64_t row = 0; row < slab.m; row += kRowsInL2) {
    simd::multiply_slab(slab, {row, std::min(slab.m, row + kRowsInL2)}, {0, slab.n}, packed);
  }
}

}  // namespace

// Both strategies below use slabs of the same depth, so they give the same bits.
void highway_matmul(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                    bool accumulate, const float* bias) {
  const Precision precision = precision_of(a.scalar_type());
  const int64_t m = out.size(0);
  const int64_t n = out.size(1);
  const int64_t k = a.size(1);
  const int64_t depth = even_block(k, simd::kSlabDepth * simd::elements_per_word(precision), 32);
  const auto for_each_slab = [&](IndexRange columns, void (*multiply)(const simd::Gemm&)) {
    for (int64_t inner = 0; inner < k; inner += depth) {
      multiply({precision, operand_from(a, 0, inner), operand_from(b, inner, columns.begin),
                out.data_ptr<float>() + columns.begin, out.stride(0), m,
                columns.end - columns.begin, std::min(depth, k - inner), accumulate || inner > 0,
                bias == nullptr ? nullptr : bias + columns.begin});
    }
  };

  // Where `a` is small and its rows are contiguous, reading it again for every block of `b` costs
  // less than sharing the packed `b` between cores.
  const int64_t threads = threads_for(m * n * k);
  if (a.stride(1) == 1 && m * k <= kSmallOperand && n >= 2 * threads * simd::kBlockColumns) {
    const auto blocks = shrinking_tasks(n, threads, kColumnUnit, kColumnUnit, simd::kBlockColumns);
    share_out(std::ssize(blocks), threads,
              [&](int64_t block) { for_each_slab(blocks[block], multiply_alone); });
    return;
  }
  const int64_t width = even_block(n, kSlabColumns, kColumnUnit);
  for (int64_t column = 0; column < n; column += width) {
    for_each_slab({column, std::min(n, column + width)}, multiply_together);
  }
}

}  // namespace twinstep::optimized
