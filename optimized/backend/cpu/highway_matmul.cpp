#include "optimized/backend/cpu/matmul.h"
#include "optimized/backend/cpu/simd/gemm.h"

#include <ATen/Parallel.h>
#include <hwy/aligned_allocator.h>

#include <atomic>

namespace twinstep::optimized {
namespace {

using simd::IndexRange;
using simd::kColumnUnit;
using simd::kRowUnit;

constexpr int64_t kMultiplyAddsPerThread = 1 << 18;  // fewer are done before a thread wakes
constexpr int64_t kSlabColumns = 1024;               // packed, a slab waits in L3
constexpr int64_t kMostRows = 40 * kRowUnit;         // of a task
constexpr int64_t kFewestRows = 2 * kRowUnit;

/// The size of the fewest equal blocks of at most `limit` that cover `size`, in whole `unit`s.
int64_t even_block(int64_t size, int64_t limit, int64_t unit) {
  return at::divup(at::divup(size, at::divup(size, limit)), unit) * unit;
}

simd::Operand operand_from(const at::Tensor& matrix, int64_t row, int64_t column) {
  const int64_t offset = row * matrix.stride(0) + column * matrix.stride(1);
  return {static_cast<const char*>(matrix.const_data_ptr()) + offset * matrix.element_size(),
          matrix.stride(0), matrix.stride(1)};
}

// Cores are seldom equally fast, so each thread takes the next task as it becomes free.
template <typename Body>
void share_out(int64_t tasks, int64_t threads, const Body& body) {
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, std::min(tasks, threads), 1, [&](int64_t, int64_t) {
    for (int64_t task = next++; task < tasks; task = next++) body(task);
  });
}

// Tasks shrink towards the end, so that the threads finish together.
std::vector<IndexRange> row_tasks(int64_t rows, int64_t threads) {
  std::vector<IndexRange> tasks;
  for (int64_t begin = 0; begin < rows; begin = tasks.back().end) {
    const int64_t share =
        threads == 1 ? kMostRows : (rows - begin) / (2 * threads) / kRowUnit * kRowUnit;
    tasks.push_back({begin, std::min(rows, begin + std::clamp(share, kFewestRows, kMostRows))});
  }
  return tasks;
}

void multiply_slab(const simd::Gemm& slab) {
  thread_local hwy::AlignedVector<float> memory(kSlabColumns * simd::kPackedFloatsPerColumn);
  float* packed = memory.data();
  const int64_t threads = std::clamp<int64_t>(slab.m * slab.n * slab.k / kMultiplyAddsPerThread, 1,
                                              at::get_num_threads());
  const auto columns = [&](int64_t part, int64_t width) {
    return IndexRange{part * width, std::min(slab.n, (part + 1) * width)};
  };
  share_out(at::divup(slab.n, kColumnUnit), threads,
            [&](int64_t part) { simd::pack_slab(slab, columns(part, kColumnUnit), packed); });

  // Columns are split too only where there are not enough rows for all threads.
  const int64_t width =
      even_block(slab.n, at::divup(slab.n, at::divup(threads * 8 * kRowUnit, slab.m)), kColumnUnit);
  const int64_t across = at::divup(slab.n, width);
  const std::vector<IndexRange> rows = row_tasks(slab.m, at::divup(threads, across));
  share_out(std::ssize(rows) * across, threads, [&](int64_t task) {
    simd::multiply_slab(slab, rows[task / across], columns(task % across, width), packed);
  });
}

}  // namespace

void highway_matmul(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                    bool accumulate) {
  const int64_t n = out.size(1);
  const int64_t k = a.size(1);
  const int64_t width = even_block(n, kSlabColumns, kColumnUnit);
  const int64_t depth = even_block(k, simd::kSlabDepth, 16);
  for (int64_t column = 0; column < n; column += width) {
    for (int64_t inner = 0; inner < k; inner += depth) {
      multiply_slab({precision_of(a.scalar_type()), operand_from(a, 0, inner),
                     operand_from(b, inner, column), out.data_ptr<float>() + column, out.stride(0),
                     out.size(0), std::min(width, n - column), std::min(depth, k - inner),
                     accumulate || inner > 0});
    }
  }
}

}  // namespace twinstep::optimized
