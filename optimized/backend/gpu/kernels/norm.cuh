#pragma once

// LayerNorm and RMSNorm with the residual stream's addition. A block holds a row in its registers,
// so every element is read once. `Input` is fp32 for the stream, and T for a post norm.

#include "optimized/backend/gpu/kernels/sums.cuh"

namespace twinstep::optimized::gpu {
namespace {

// At most.
constexpr int kNormThreads = kWidestRmsNorm / kPerThread;
constexpr int kLayerNormThreads = kWidestLayerNorm / kPerThread;

template <typename T, typename Input, bool kAligned>
__global__ void __launch_bounds__(kNormThreads) norm_forward(const NormForward a) {
  const NormRows& norm = a.norm;
  const int64_t row = blockIdx.x;
  const int column = threadIdx.x * kPerThread;
  const int count = norm.width - column;

  Input* input = row_of<Input>(norm.input, row) + column;
  Values<> x;
  if (a.stream.data != nullptr) {
    x = plus(load<kAligned>(row_of<float>(a.stream, row) + column, count),
             load<kAligned>(row_of<T>(a.branch, row) + column, count));
    store<kAligned>(x, input, count);
  } else {
    x = load<kAligned>(input, count);
  }

  float mean = 0;
  if (norm.bias != nullptr) {
    TWINSTEP_UNROLL for (int i = 0; i < kPerThread; ++i) mean += x[i];
    mean = block_reduce(mean) / norm.width;
  }
  float squares = 0;
  TWINSTEP_UNROLL for (int i = 0; i < kPerThread; ++i) {
    x[i] = i < count ? x[i] - mean : 0;
    squares = fmaf(x[i], x[i], squares);
  }
  const float inverse_deviation = 1 / sqrtf(block_reduce(squares) / norm.width + norm.eps);
  if (threadIdx.x == 0) {
    norm.statistics[2 * row] = mean;
    norm.statistics[2 * row + 1] = inverse_deviation;
  }

  const Values<> gain = load<kAligned>(static_cast<const T*>(norm.gain) + column, count);
  Values<> y{};
  if (norm.bias != nullptr) y = load<kAligned>(static_cast<const T*>(norm.bias) + column, count);
  TWINSTEP_UNROLL for (int i = 0; i < kPerThread; ++i) {
    y[i] = fmaf(x[i] * inverse_deviation, gain[i] + norm.gain_offset, y[i]);
  }
  store<kAligned>(y, row_of<T>(a.out, row) + column, count);
}

// With z the standardized input and dz = gain * d_out:
//   d_input = (dz - mean(dz) - z * mean(dz * z)) / deviation, without mean(dz) for RMSNorm.
// A block takes many rows, and keeps its sums for the gain and the bias in registers.
template <typename T, typename Input, bool kAligned, bool kCentred>
__global__ void __launch_bounds__(kCentred ? kLayerNormThreads : kNormThreads)
    norm_backward(const NormBackward a) {
  const NormRows& norm = a.norm;
  const int column = threadIdx.x * kPerThread;
  const int count = norm.width - column;
  Values<> sums[kCentred ? 2 : 1]{};  // for the gain, then the bias

  for (int row = blockIdx.x; row < norm.rows; row += gridDim.x) {
    Values<> z = load<kAligned>(row_of<Input>(norm.input, row) + column, count);
    Values<> dz = load<kAligned>(row_of<T>(a.d_out, row) + column, count);
    const Values<> gain = load<kAligned>(static_cast<const T*>(norm.gain) + column, count);
    const float mean = kCentred ? norm.statistics[2 * row] : 0;
    const float inverse_deviation = norm.statistics[2 * row + 1];

    Pair<float> totals{};  // of dz * z, and of dz
    TWINSTEP_UNROLL for (int i = 0; i < kPerThread; ++i) {
      z[i] = (z[i] - mean) * inverse_deviation;
      sums[0][i] = fmaf(dz[i], z[i], sums[0][i]);
      if constexpr (kCentred) sums[1][i] += dz[i];
      dz[i] *= gain[i] + norm.gain_offset;
      totals = {fmaf(dz[i], z[i], totals.first), totals.second + dz[i]};
    }
    Values<> d_input{};  // on its way while the block sums
    if (a.accumulate) d_input = load<kAligned>(row_of<float>(a.d_input, row) + column, count);
    totals = kCentred ? block_reduce(totals) : Pair<float>{block_reduce(totals.first), 0};

    const float along_z = totals.first / norm.width;
    const float shift = totals.second / norm.width;
    TWINSTEP_UNROLL for (int i = 0; i < kPerThread; ++i) {
      d_input[i] = fmaf(dz[i] - shift - z[i] * along_z, inverse_deviation, d_input[i]);
    }
    if (a.d_input.data != nullptr) {
      store<kAligned>(d_input, row_of<float>(a.d_input, row) + column, count);
    }
    if (a.d_input_rounded.data != nullptr) {
      store<kAligned>(d_input, row_of<T>(a.d_input_rounded, row) + column, count);
    }
  }

  if (!sum_over_blocks(sums, a.scratch)) return;
  add_to(a.d_gain + column, sums[0], count);
  if constexpr (kCentred) add_to(a.d_bias + column, sums[1], count);
}

inline bool is_aligned(const NormRows& norm) {
  return all_aligned(norm.width, norm.input, norm.gain, norm.bias);
}

inline void run(const NormForward& a, Stream stream) {
  const Grid grid{a.norm.rows, 1, threads_for(a.norm.width, kNormThreads)};
  const bool aligned = is_aligned(a.norm) && all_aligned(a.stream, a.branch, a.out);
  with_types(a.norm.type, aligned, [&](auto element, auto whole) {
    using T = decltype(element);
    launch(a.norm.wide_input ? norm_forward<T, float, whole()> : norm_forward<T, T, whole()>, grid,
           a, stream);
  });
}

template <typename T, typename Input, bool kAligned>
auto norm_backward_for(const NormRows& norm) {
  return norm.bias != nullptr ? norm_backward<T, Input, kAligned, true>
                              : norm_backward<T, Input, kAligned, false>;
}

inline void run(const NormBackward& a, Stream stream) {
  const int threads = threads_for(a.norm.width, kNormThreads);
  const Grid grid{summing_blocks(a.norm.rows, threads), 1, threads};
  const bool aligned = is_aligned(a.norm) && all_aligned(a.d_out, a.d_input, a.d_input_rounded);
  with_types(a.norm.type, aligned, [&](auto element, auto whole) {
    using T = decltype(element);
    launch(a.norm.wide_input ? norm_backward_for<T, float, whole()>(a.norm)
                             : norm_backward_for<T, T, whole()>(a.norm),
           grid, a, stream);
  });
}

}  // namespace
}  // namespace twinstep::optimized::gpu
