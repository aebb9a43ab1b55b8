#pragma once

// The RMSNorm and the rotation of query and key heads, in one pass. A few lanes of a warp share a
// head, and each holds both elements of the pairs that it turns. y counts queries, keys and values.

#include "optimized/backend/gpu/kernels/sums.cuh"

namespace twinstep::optimized::gpu {
namespace {

constexpr int kHeadThreads = 128;

/// Two runs of a head's elements. Where they turn, element i of one pairs with that of the other.
struct Share {
  int column[2];
  int count[2];
  bool turns;
};

TWINSTEP_HOST_DEVICE inline int turning_lanes(const PrepareHeads& a) {
  return (a.rotary_width / 2 + kPerThread - 1) / kPerThread;
}

/// The lanes that share a head: a power of two.
TWINSTEP_HOST_DEVICE inline int lanes_of_head(const PrepareHeads& a) {
  const int others = (a.head_dim - a.rotary_width + 2 * kPerThread - 1) / (2 * kPerThread);
  int lanes = 1;
  while (lanes < turning_lanes(a) + others) lanes *= 2;
  return lanes;
}

__device__ inline Share share_of(const PrepareHeads& a, int lane) {
  if (lane < turning_lanes(a)) {
    const int pairs = a.rotary_width / 2;
    const int first = lane * kPerThread;
    return {{first, pairs + first}, {pairs - first, pairs - first}, true};
  }
  const int first = a.rotary_width + (lane - turning_lanes(a)) * 2 * kPerThread;
  return {
      {first, first + kPerThread}, {a.head_dim - first, a.head_dim - first - kPerThread}, false};
}

template <bool kAligned, typename T>
__device__ void load_share(Values<> (&x)[2], const T* head, const Share& share) {
  TWINSTEP_UNROLL for (int half = 0; half < 2; ++half) {
    x[half] = load<kAligned>(head + share.column[half], share.count[half]);
  }
}

template <bool kAligned, typename T>
__device__ void store_share(const Values<> (&x)[2], T* head, const Share& share) {
  TWINSTEP_UNROLL for (int half = 0; half < 2; ++half) {
    store<kAligned>(x[half], head + share.column[half], share.count[half]);
  }
}

/// Head `index` of [rows, heads].
template <typename T>
__device__ T* head_of(const Rows& rows, const PrepareHeads& a, int heads, int index) {
  return row_of<T>(rows, index / heads) + index % heads * a.head_dim;
}

/// `sign` is 1 forward and -1 backward.
template <bool kAligned>
__device__ void turn(Values<> (&x)[2], const PrepareHeads& a, int64_t row, const Share& share,
                     float sign) {
  Values<> cos_sin[2];
  load_share<kAligned>(cos_sin, a.cos_sin + row * a.rotary_width, share);
  TWINSTEP_UNROLL for (int i = 0; i < kPerThread; ++i) {
    const float cos = cos_sin[0][i];
    const float sin = sign * cos_sin[1][i];
    const float first = x[0][i];
    x[0][i] = first * cos - x[1][i] * sin;
    x[1][i] = x[1][i] * cos + first * sin;
  }
}

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kHeadThreads) heads_forward(const PrepareHeads a) {
  const HeadGroup& group = a.groups[blockIdx.y];
  const int lanes = lanes_of_head(a);
  const int lane = threadIdx.x % lanes;
  const int first = blockIdx.x * (kHeadThreads / lanes);
  if (first >= a.rows * group.heads) return;  // there are fewer keys than queries
  const int index = first + threadIdx.x / lanes;
  // A lane beyond the last head still takes part in its warp's sums, with nothing.
  const bool active = index < a.rows * group.heads;
  const Share share = active ? share_of(a, lane) : Share{};

  Values<> x[2];
  load_share<kAligned>(x, head_of<T>(group.from, a, group.heads, index), share);
  if (group.gain != nullptr) {
    store_share<kAligned>(x, head_of<T>(group.unnormed, a, group.heads, index), share);
    float squares = 0;
    TWINSTEP_UNROLL for (int i = 0; i < kPerThread; ++i) {
      squares += x[0][i] * x[0][i] + x[1][i] * x[1][i];
    }
    const float inverse_deviation = 1 / sqrtf(warp_reduce(squares, lanes) / a.head_dim + a.eps);
    if (active && lane == 0) {
      group.statistics[2 * int64_t{index}] = 0;
      group.statistics[2 * int64_t{index} + 1] = inverse_deviation;
    }
    Values<> gain[2];
    load_share<kAligned>(gain, static_cast<const T*>(group.gain), share);
    TWINSTEP_UNROLL for (int half = 0; half < 2; ++half) {
      TWINSTEP_UNROLL for (int i = 0; i < kPerThread; ++i) {
        x[half][i] *= inverse_deviation * (gain[half][i] + a.gain_offset);
      }
    }
  }
  if (share.turns) turn<kAligned>(x, a, index / group.heads, share, 1);
  store_share<kAligned>(x, head_of<T>(group.to, a, group.heads, index), share);
}

/// Turns `d` from the gradient of a head's norm into that of its input, as in norm.cuh.
template <typename T, bool kAligned>
__device__ void unnorm(Values<> (&d)[2], Values<> (&d_gain)[2], const PrepareHeads& a,
                       const HeadGroup& group, int index, bool active, const Share& share) {
  Values<> z[2];
  Values<> gain[2];
  load_share<kAligned>(z, head_of<T>(group.unnormed, a, group.heads, index), share);
  load_share<kAligned>(gain, static_cast<const T*>(group.gain), share);
  const float inverse_deviation = active ? group.statistics[2 * int64_t{index} + 1] : 0;
  float along_z = 0;
  TWINSTEP_UNROLL for (int half = 0; half < 2; ++half) {
    TWINSTEP_UNROLL for (int i = 0; i < kPerThread; ++i) {
      z[half][i] *= inverse_deviation;
      d_gain[half][i] = fmaf(d[half][i], z[half][i], d_gain[half][i]);
      d[half][i] *= gain[half][i] + a.gain_offset;
      along_z = fmaf(d[half][i], z[half][i], along_z);
    }
  }
  along_z = warp_reduce(along_z, lanes_of_head(a)) / a.head_dim;
  TWINSTEP_UNROLL for (int half = 0; half < 2; ++half) {
    TWINSTEP_UNROLL for (int i = 0; i < kPerThread; ++i) {
      d[half][i] = (d[half][i] - z[half][i] * along_z) * inverse_deviation;
    }
  }
}

// It also gathers the attention's three gradients into one matrix, for the product that follows.
template <typename T, bool kAligned, bool kNormed>
__global__ void __launch_bounds__(kHeadThreads, 4) heads_backward(const PrepareHeads a) {
  const HeadGroup& group = a.groups[blockIdx.y];
  const int lanes = lanes_of_head(a);
  const int at_once = kHeadThreads / lanes;
  const Share own = share_of(a, threadIdx.x % lanes);
  const bool normed = kNormed && group.gain != nullptr;
  Values<> d_gain[2]{};

  for (int first = blockIdx.x * at_once; first < a.rows * group.heads;
       first += gridDim.x * at_once) {
    const int index = first + threadIdx.x / lanes;
    const bool active = index < a.rows * group.heads;
    const Share share = active ? own : Share{};
    Values<> d[2];
    load_share<kAligned>(d, head_of<T>(group.from, a, group.heads, index), share);
    if (group.turns && share.turns) turn<kAligned>(d, a, index / group.heads, share, -1);
    if (normed) unnorm<T, kAligned>(d, d_gain, a, group, index, active, share);
    store_share<kAligned>(d, head_of<T>(group.to, a, group.heads, index), share);
  }

  if constexpr (kNormed) {
    if (!normed || !sum_over_blocks(d_gain, a.scratch)) return;
    // What is left is the sum over the threads that hold the same elements of other heads.
    __shared__ float of_threads[2][kPerThread][kHeadThreads];
    TWINSTEP_UNROLL for (int half = 0; half < 2; ++half) {
      TWINSTEP_UNROLL for (int i = 0; i < kPerThread; ++i) {
        of_threads[half][i][threadIdx.x] = d_gain[half][i];
      }
    }
    __syncthreads();
    if (static_cast<int>(threadIdx.x) >= lanes) return;
    TWINSTEP_UNROLL for (int half = 0; half < 2; ++half) {
      Values<> total{};
      for (int thread = threadIdx.x; thread < kHeadThreads; thread += lanes) {
        TWINSTEP_UNROLL for (int i = 0; i < kPerThread; ++i) total[i] +=
            of_threads[half][i][thread];
      }
      add_to(group.d_gain + own.column[half], total, own.count[half]);
    }
  }
}

inline void run(const PrepareHeads& a, Stream stream) {
  bool aligned = all_aligned(a.head_dim, a.rotary_width / 2, a.cos_sin);
  for (const HeadGroup& group : a.groups) {
    aligned = aligned && all_aligned(group.from, group.to, group.unnormed, group.gain);
  }
  // The first group has the most heads.
  const int64_t lanes = int64_t{a.rows} * a.groups[0].heads * lanes_of_head(a);
  Grid grid{divide_up(lanes, kHeadThreads), a.group_count, kHeadThreads};
  const bool sums = a.backward && a.groups[0].gain != nullptr;
  // The values have no sums, and their blocks are soon done.
  if (sums) grid.x = summing_blocks(grid.x, 2 * kHeadThreads);
  with_types(a.type, aligned, [&](auto element, auto whole) {
    using T = decltype(element);
    const auto backward =
        sums ? heads_backward<T, whole(), true> : heads_backward<T, whole(), false>;
    launch(a.backward ? backward : heads_forward<T, whole()>, grid, a, stream);
  });
}

}  // namespace
}  // namespace twinstep::optimized::gpu
