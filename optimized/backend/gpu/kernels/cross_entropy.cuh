#pragma once

// The loss and its gradient, written over the logits. A block takes a row, and reads it twice.
// With s the smoothing, and Z = logsumexp(x):
//   loss = Z - x[target] - s mean(x - x[target]) + z_loss Z^2
//   its gradient = (1 + 2 z_loss Z) softmax(x) - (1 - s) one_hot - s / width
// The policy gradient's loss is a function of that one, so its gradient is a multiple.

#include "optimized/backend/gpu/kernels/sums.cuh"

#include <cfloat>

namespace twinstep::optimized::gpu {
namespace {

constexpr int kLossThreads = 1024;  // at most

/// Of the logits that a thread has seen.
struct RunningSums {
  float largest = -FLT_MAX;
  float powers = 0;        // the sum of exp(x - largest)
  float above_target = 0;  // the sum of x - x[target]
};

template <typename T>
__device__ void take_in(RunningSums& sums, const Values<>& x, int count, float target_logit) {
  float largest = sums.largest;
  TWINSTEP_UNROLL for (int i = 0; i < kPerThread; ++i) largest = fmaxf(largest, x[i]);
  sums.powers *= exp_for<T>(sums.largest - largest);
  sums.largest = largest;
  TWINSTEP_UNROLL for (int i = 0; i < kPerThread; ++i) {
    sums.powers += exp_for<T>(x[i] - largest);
    if (i < count) sums.above_target += x[i] - target_logit;
  }
}

/// The gradient is scale * exp(x - largest) - spread, but at the target.
struct Slopes {
  float largest;
  float scale;
  float spread;
  float at_target;
};

/// `target` counts from the first element of `x`.
template <typename T>
__device__ Values<> gradient_of(Values<> x, const Slopes& slopes, int target) {
  TWINSTEP_UNROLL for (int i = 0; i < kPerThread; ++i) {
    const float others = fmaf(exp_for<T>(x[i] - slopes.largest), slopes.scale, -slopes.spread);
    x[i] = i == target ? slopes.at_target : others;
  }
  return x;
}

// With kAligned the rows start aligned, and their width may still be odd.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kLossThreads) cross_entropy(const CrossEntropy a) {
  const T* logits = row_of<T>(a.logits, blockIdx.x);
  const auto target = static_cast<int>(a.targets[blockIdx.x]);
  const float target_logit = widened(logits[target]);
  const int step = blockDim.x * kPerThread;
  const int own = threadIdx.x * kPerThread;
  const int tail = a.width / kPerThread * kPerThread;  // thread 0 takes what lies from here on
  const int tail_count = threadIdx.x == 0 ? a.width - tail : 0;

  RunningSums sums;
  TWINSTEP_UNROLL_4 for (int column = own; column < tail; column += step) {
    take_in<T>(sums, load<kAligned>(logits + column, kPerThread), kPerThread, target_logit);
  }
  const Values<> last = load<false>(logits + tail, tail_count, -INFINITY);
  take_in<T>(sums, last, tail_count, target_logit);

  const float largest = block_reduce<Max>(sums.largest);
  const Pair<float> totals =
      block_reduce(Pair<float>{sums.powers * expf(sums.largest - largest), sums.above_target});
  const float log_powers = logf(totals.first);
  const float log_sum = largest + log_powers;
  const float target_loss = (largest - target_logit) + log_powers;
  const float smoothed = a.smoothing > 0 ? a.smoothing * totals.second / a.width : 0;
  Surrogate own_loss{target_loss - smoothed + a.z_loss * log_sum * log_sum, 1};
  if (a.rollouts != nullptr) own_loss = surrogate(target_loss, a.rollouts[blockIdx.x], a.bounds);
  if (threadIdx.x == 0) a.losses[blockIdx.x] = own_loss.loss;

  const float weight = a.weights[blockIdx.x] * own_loss.slope;
  const float z_slope = 2 * a.z_loss * log_sum;
  const float spread = weight * a.smoothing / a.width;
  const float at_target = expm1f(-target_loss) + z_slope * expf(-target_loss) + a.smoothing;
  const Slopes slopes{largest, weight * (1 + z_slope) / totals.first, spread,
                      weight * at_target - spread};

  T* d_logits = row_of<T>(a.d_logits, blockIdx.x);
  store<false>(gradient_of<T>(last, slopes, target - tail), d_logits + tail, tail_count);
  // From the end, which is still in the cache, and two loads ahead of the stores that may alias.
  for (int column = tail - kPerThread - own; column >= 0; column -= 2 * step) {
    const int next = column - step;
    const int next_count = next >= 0 ? kPerThread : 0;
    const Values<> x = load<kAligned>(logits + column, kPerThread);
    const Values<> y = load<kAligned>(logits + next, next_count);
    store<kAligned>(gradient_of<T>(x, slopes, target - column), d_logits + column, kPerThread);
    store<kAligned>(gradient_of<T>(y, slopes, target - next), d_logits + next, next_count);
  }
}

inline void run(const CrossEntropy& a, Stream stream) {
  constexpr int kLoadsAtLeast = 4;  // for each thread
  const Grid grid{a.rows, 1, threads_for(divide_up(a.width, kLoadsAtLeast), kLossThreads)};
  with_types(a.type, all_aligned(a.logits, a.d_logits), [&](auto element, auto aligned) {
    launch(cross_entropy<decltype(element), aligned()>, grid, a, stream);
  });
}

}  // namespace
}  // namespace twinstep::optimized::gpu
