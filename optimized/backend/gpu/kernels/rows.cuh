#pragma once

// Embeddings, forward and backward, and the gradient of a bias. y counts strips of columns.

#include "optimized/backend/gpu/kernels/sums.cuh"

namespace twinstep::optimized::gpu {
namespace {

constexpr int kStripThreads = 128;

__device__ inline int strip_column() {
  return (blockIdx.y * blockDim.x + threadIdx.x) * kPerThread;
}

inline Grid strips(int blocks, int width) {
  const int threads = threads_for(width, kStripThreads);
  return {blocks, divide_up(width, threads * kPerThread), threads};
}

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kStripThreads) look_up(const LookUp a) {
  const int column = strip_column();
  const int count = a.width - column;
  float* out = row_of<float>(a.out, blockIdx.x) + column;
  const Values<> entry = load<kAligned>(row_of<T>(a.table, a.indices[blockIdx.x]) + column, count);
  store<kAligned>(plus(load<kAligned>(out, a.accumulate ? count : 0), entry, a.scale), out, count);
}

inline void run(const LookUp& a, Stream stream) {
  with_types(a.type, all_aligned(a.width, a.table, a.out), [&](auto element, auto aligned) {
    launch(look_up<decltype(element), aligned()>, strips(a.rows, a.width), a, stream);
  });
}

// Equal indices are neighbours in `order`. The block at the start of such a run adds all of it.
template <bool kAligned>
__global__ void __launch_bounds__(kStripThreads) add_rows(const AddRows a) {
  const int first = blockIdx.x;
  const int64_t index = a.indices[a.order[first]];
  if (first > 0 && a.indices[a.order[first - 1]] == index) return;
  // By bisection, so that the loads of a frequent token's rows do not wait for each other.
  int last = first;
  for (int end = a.count; end - last > 1;) {
    const int middle = last + (end - last) / 2;
    (a.indices[a.order[middle]] == index ? last : end) = middle;
  }

  const int column = strip_column();
  const int count = a.width - column;
  if (count <= 0) return;
  Values<> sum{};
  TWINSTEP_UNROLL_4 for (int i = first; i <= last; ++i) {
    sum = plus(sum, load<kAligned>(row_of<float>(a.terms, a.order[i]) + column, count));
  }
  float* entry = row_of<float>(a.table, index) + column;
  store<kAligned>(plus(load<kAligned>(entry, count), sum, a.scale), entry, count);
}

inline void run(const AddRows& a, Stream stream) {
  launch(all_aligned(a.width, a.table, a.terms) ? add_rows<true> : add_rows<false>,
         strips(a.count, a.width), a, stream);
}

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kStripThreads, 8) column_sums(const ColumnSums a) {
  const int column = strip_column();
  const int count = a.width - column;
  Values<> sums[1]{};
  if (count > 0) {
    TWINSTEP_UNROLL_4 for (int row = blockIdx.x; row < a.rows; row += gridDim.x) {
      sums[0] = plus(sums[0], load<kAligned>(row_of<T>(a.terms, row) + column, count));
    }
  }
  if (sum_over_blocks(sums, a.scratch)) add_to(a.sums + column, sums[0], count);
}

inline void run(const ColumnSums& a, Stream stream) {
  constexpr int kRowsAtLeast = 8;  // for each block
  Grid grid = strips(1, a.width);
  grid.x = summing_blocks(divide_up(a.rows, kRowsAtLeast), grid.y * grid.threads);
  with_types(a.type, all_aligned(a.width, a.terms), [&](auto element, auto aligned) {
    launch(column_sums<decltype(element), aligned()>, grid, a, stream);
  });
}

}  // namespace
}  // namespace twinstep::optimized::gpu
