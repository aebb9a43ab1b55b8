#pragma once

// Sums over a warp, a block and a launch. Each adds in a fixed order, so a run repeats to the bit.

#include "optimized/backend/gpu/kernels/values.cuh"

#include <algorithm>

namespace twinstep::optimized::gpu {
namespace {

template <typename T>
struct Pair {
  T first;
  T second;
};

struct Add {
  __device__ float operator()(float a, float b) const { return a + b; }
  template <typename T>
  __device__ Pair<T> operator()(Pair<T> a, Pair<T> b) const {
    return {a.first + b.first, a.second + b.second};
  }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

__device__ inline float of_lane_xor(float own, int lanes) {
  return __shfl_xor_sync(0xffffffff, own, lanes);
}
template <typename T>
__device__ Pair<T> of_lane_xor(Pair<T> own, int lanes) {
  return {__shfl_xor_sync(0xffffffff, own.first, lanes),
          __shfl_xor_sync(0xffffffff, own.second, lanes)};
}

/// Over each run of `lanes` threads, a power of two. The whole warp calls it, and all get a result.
template <typename Operation = Add, typename T>
__device__ T warp_reduce(T own, int lanes = 32) {
  for (int apart = lanes / 2; apart > 0; apart /= 2)
    own = Operation()(own, of_lane_xor(own, apart));
  return own;
}

/// The whole block calls it, and all get the result.
template <typename Operation = Add, typename T>
__device__ T block_reduce(T own) {
  __shared__ T of_warps[32];
  own = warp_reduce<Operation>(own);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
  __syncthreads();
  T total = of_warps[0];
  for (unsigned warp = 1; warp < blockDim.x / 32; ++warp)
    total = Operation()(total, of_warps[warp]);
  __syncthreads();  // before the next call overwrites what is being read
  return total;
}

constexpr int kFanIn = 32;

/// Blocks along x for a launch that ends in sum_over_blocks, with `threads` for each x. They about
/// fill an A100 or an H100 once, and their partial sums fit the scratch.
inline int summing_blocks(int tasks, int threads) {
  return std::clamp((96 << 10) / threads, 1, tasks);
}

/// Adds up each thread's `own` over the blocks along x. Returns true in the one block that is left
/// with the totals. Of each kFanIn blocks, the last to arrive adds their sums in index order and
/// goes on to the next level, so no sum depends on timing and no block waits for another.
template <int kSums>
__device__ bool sum_over_blocks(Values<> (&own)[kSums], const SumScratch& scratch) {
  using Slot = Packed<float, kPerThread>;
  __shared__ bool arrived_last;
  int index = blockIdx.x;
  int count = gridDim.x;
  // The levels of each y lie side by side: fewer than `groups` counters, and as many more sums.
  const int groups = count / (kFanIn - 1) + 3;
  unsigned* arrivals = scratch.arrivals + blockIdx.y * groups;
  int level = blockIdx.y * (count + groups);
  const auto slot = [&](int block, int sum) {
    return scratch.partial_sums +
           (((level + block) * kSums + sum) * blockDim.x + threadIdx.x) * kPerThread;
  };
  while (count > 1) {
    TWINSTEP_UNROLL for (int sum = 0; sum < kSums; ++sum) {
      store<true>(own[sum], slot(index, sum), kPerThread);
    }
    __threadfence();
    __syncthreads();
    const int group = index / kFanIn;
    const int left = count - group * kFanIn;
    const unsigned members = left < kFanIn ? left : kFanIn;
    if (threadIdx.x == 0) {
      // It wraps to zero at the last arrival, ready for the next launch.
      arrived_last = atomicInc(arrivals + group, members - 1) == members - 1;
      __threadfence();
    }
    __syncthreads();
    if (!arrived_last) return false;

    TWINSTEP_UNROLL for (int sum = 0; sum < kSums; ++sum) {
      own[sum] = {};
      for (unsigned member = 0; member < members; ++member) {
        const auto part = load_from_other_block<Slot>(slot(group * kFanIn + member, sum));
        TWINSTEP_UNROLL for (int i = 0; i < kPerThread; ++i) own[sum][i] += part.at[i];
      }
    }
    level += count;
    index = group;
    count = (count + kFanIn - 1) / kFanIn;
    arrivals += count;
  }
  return true;
}

/// to += values, where `to` is a parameter's gradient, which need not be aligned.
__device__ inline void add_to(float* to, const Values<>& values, int count) {
  store<false>(plus(load<false>(to, count), values), to, count);
}

}  // namespace
}  // namespace twinstep::optimized::gpu
