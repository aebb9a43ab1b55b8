#pragma once

// The optimizer's passes, over the chunks of any number of tensors at once. StepCoefficients has
// the formulas. Norms are summed in fp64.

#include "optimized/backend/gpu/kernels/sums.cuh"

namespace twinstep::optimized::gpu {
namespace {

constexpr int kStepThreads = 128;
constexpr int kFloatsAtOnce = 4;  // 16 bytes

using Floats = Values<kFloatsAtOnce>;

__device__ inline double squares_of(const Floats& x) {
  double sum = 0;
  TWINSTEP_UNROLL for (int i = 0; i < kFloatsAtOnce; ++i) sum += double{x[i]} * double{x[i]};
  return sum;
}

/// Elements [at, at + count) of a chunk. `sums` has the squares of w, and of u or the gradient.
template <Pass kPass, typename Working, bool kAligned>
__device__ void step_elements(const StepSlice& s, const StepCoefficients& c, int at, int count,
                              Pair<double>& sums) {
  Floats u = load<kAligned, kFloatsAtOnce>(s.gradient + at, count);
  if constexpr (kPass == Pass::gradient_squares) {
    sums.second += squares_of(u);
  } else if constexpr (kPass == Pass::advance_moments) {
    const Floats w = load<kAligned, kFloatsAtOnce>(s.w + at, count);
    Floats m = load<kAligned, kFloatsAtOnce>(s.m + at, count);
    Floats v = load<kAligned, kFloatsAtOnce>(s.v + at, count);
    TWINSTEP_UNROLL for (int i = 0; i < kFloatsAtOnce; ++i) {
      const float g = c.gradient_scale * u[i];
      m[i] = fmaf(c.beta1, m[i], c.m_rate * g);
      v[i] = fmaf(c.beta2, v[i], c.v_rate * g * g);
      const float adam = c.m_scale * m[i] / (sqrtf(c.v_scale * v[i]) + c.eps);
      u[i] = i < count ? fmaf(s.decay, w[i], adam) : 0;
    }
    store<kAligned>(m, s.m + at, count);
    store<kAligned>(v, s.v + at, count);
    store<kAligned>(u, s.gradient + at, count);
    sums = {sums.first + squares_of(w), sums.second + squares_of(u)};
  } else {
    const Floats w = plus(load<kAligned, kFloatsAtOnce>(s.w + at, count), u, -s.step_size);
    store<kAligned>(w, s.w + at, count);
    if (s.working != nullptr) store<kAligned>(w, static_cast<Working*>(s.working) + at, count);
  }
}

template <Pass kPass, typename Working>
__global__ void __launch_bounds__(kStepThreads) step_pass(const StepPass a) {
  StepSlice chunk = a.chunks[blockIdx.x];
  if (kPass == Pass::apply && a.norms != nullptr) {
    const double ratio = trust_ratio(a.norms[a.tensor_of_chunk[blockIdx.x]]);
    chunk.step_size = a.trust.step_size(ratio, chunk.decay);
  }
  const bool aligned = is_aligned(chunk.w) && is_aligned(chunk.m) && is_aligned(chunk.v) &&
                       is_aligned(chunk.gradient) && is_aligned(chunk.working);
  const auto size = static_cast<int>(chunk.size);
  const int whole = aligned ? size / kFloatsAtOnce * kFloatsAtOnce : 0;
  const int own = threadIdx.x * kFloatsAtOnce;
  constexpr int kStep = kStepThreads * kFloatsAtOnce;

  Pair<double> sums{};
  TWINSTEP_UNROLL_4 for (int at = own; at < whole; at += kStep) {
    step_elements<kPass, Working, true>(chunk, a.coefficients, at, kFloatsAtOnce, sums);
  }
  for (int at = whole + own; at < size; at += kStep) {
    step_elements<kPass, Working, false>(chunk, a.coefficients, at, size - at, sums);
  }
  if constexpr (kPass != Pass::apply) {
    sums = block_reduce(sums);
    if (threadIdx.x == 0) a.chunk_sums[blockIdx.x] = {sums.first, sums.second};
  }
}

inline void run(const StepPass& a, Stream stream) {
  const Grid grid{a.count, 1, kStepThreads};
  if (a.pass == Pass::gradient_squares) {
    launch(step_pass<Pass::gradient_squares, float>, grid, a, stream);
  } else if (a.pass == Pass::advance_moments) {
    launch(step_pass<Pass::advance_moments, float>, grid, a, stream);
  } else {
    with_types(a.type, true, [&](auto element, auto) {
      launch(step_pass<Pass::apply, decltype(element)>, grid, a, stream);
    });
  }
}

__global__ void __launch_bounds__(kStepThreads) sum_chunks(const SumChunks a) {
  const int end = a.bounds[blockIdx.x + 1];
  Pair<double> sums{};
  for (int i = a.bounds[blockIdx.x] + threadIdx.x; i < end; i += kStepThreads) {
    sums = {sums.first + a.chunk_sums[i].w, sums.second + a.chunk_sums[i].u};
  }
  sums = block_reduce(sums);
  if (threadIdx.x == 0) a.sums[blockIdx.x] = {sums.first, sums.second};
}

inline void run(const SumChunks& a, Stream stream) {
  launch(sum_chunks, {a.count, 1, kStepThreads}, a, stream);
}

}  // namespace
}  // namespace twinstep::optimized::gpu
