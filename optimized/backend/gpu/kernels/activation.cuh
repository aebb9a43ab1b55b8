#pragma once

// SiLU and GELU, gated or not. Both are f(x) = x s with s = sigmoid(t(x)), so
// f'(x) = s + f(x) t'(x) (1 - s). For GELU, x (1 + tanh(u)) / 2 = x sigmoid(2u).

#include "optimized/backend/gpu/kernels/rows.cuh"

namespace twinstep::optimized::gpu {
namespace {

/// t(x) = x (linear + cubic x^2)
struct Steepness {
  float linear;
  float cubic;
};

__device__ inline Steepness steepness_of(const Activate& a) {
  constexpr float kGelu = 1.5957691216057308F;  // 2 sqrt(2 / pi)
  return a.gelu ? Steepness{kGelu, kGelu * 0.044715F} : Steepness{1, 0};
}

template <typename T>
__device__ float gate_of(float x, Steepness t) {
  const float power = exp_for<T>(-x * fmaf(t.cubic * x, x, t.linear));
  return std::is_same_v<T, float> ? 1 / (1 + power) : fast_inverse(1 + power);
}

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kStripThreads) activate(const Activate a) {
  const int column = strip_column();
  const int count = a.width - column;
  const T* input = row_of<T>(a.input, blockIdx.x) + column;
  Values<> x = load<kAligned>(input, count);
  const Values<> up = load<kAligned>(input + a.width, a.gated ? count : 0, 1);
  const Steepness t = steepness_of(a);
  TWINSTEP_UNROLL for (int i = 0; i < kPerThread; ++i) x[i] *= gate_of<T>(x[i], t) * up[i];
  store<kAligned>(x, row_of<T>(a.result, blockIdx.x) + column, count);
}

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kStripThreads) activate_backward(const Activate a) {
  const int column = strip_column();
  const int count = a.width - column;
  const T* input = row_of<T>(a.input, blockIdx.x) + column;
  const Values<> x = load<kAligned>(input, count);
  const Values<> up = load<kAligned>(input + a.width, a.gated ? count : 0, 1);
  const Values<> d_out = load<kAligned>(row_of<T>(a.d_out, blockIdx.x) + column, count);
  const Steepness t = steepness_of(a);
  Values<> d_x;
  Values<> d_up;
  TWINSTEP_UNROLL for (int i = 0; i < kPerThread; ++i) {
    const float s = gate_of<T>(x[i], t);
    const float f = x[i] * s;
    const float slope = fmaf(3 * t.cubic * x[i], x[i], t.linear);
    d_x[i] = d_out[i] * up[i] * fmaf(f * slope, 1 - s, s);
    d_up[i] = d_out[i] * f;
  }
  T* d_input = row_of<T>(a.result, blockIdx.x) + column;
  store<kAligned>(d_x, d_input, count);
  if (a.gated) store<kAligned>(d_up, d_input + a.width, count);
}

inline void run(const Activate& a, Stream stream) {
  const bool aligned = all_aligned(a.width, a.input, a.d_out, a.result);
  with_types(a.type, aligned, [&](auto element, auto whole) {
    using T = decltype(element);
    launch(a.d_out.data != nullptr ? activate_backward<T, whole()> : activate<T, whole()>,
           strips(a.rows, a.width), a, stream);
  });
}

}  // namespace
}  // namespace twinstep::optimized::gpu
