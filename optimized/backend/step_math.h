#pragma once

// The optimizer's arithmetic on one element. The CUDA kernels are made of these functions, and host
// tests run the same ones, so this header needs nothing but the standard library.

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define TWINSTEP_HOST_DEVICE __host__ __device__
#else
#define TWINSTEP_HOST_DEVICE
#endif

namespace twinstep::optimized {

/// The constants of one update. Each element follows
///   g = gradient_scale * gradient
///   m = beta1 * m + m_rate * g
///   v = beta2 * v + v_rate * g^2
///   u = m_scale * m / (sqrt(v_scale * v) + eps) + decay * w
///   w = w - step_size * u
struct StepCoefficients {
  float gradient_scale;
  float beta1;
  float m_rate;  // 1 - beta1, taken in fp64
  float beta2;
  float v_rate;
  float m_scale;
  float v_scale;
  float eps;
};

/// A run of elements of one tensor, in the memory of the kernels that are given it.
struct StepSlice {
  float* w;
  float* m;
  float* v;
  float* gradient;  // the first pass leaves u in its place, for the second
  void* working;    // takes the new weights in working precision; null where that is `w` itself
  int64_t size;
  float decay;
  float step_size;  // the rate times the trust ratio; read by `apply` alone
};

/// Summed in fp64. In the gradient's own pass, `u` holds the gradient's.
struct SquaredNorms {
  double w = 0;
  double u = 0;
};

enum class Pass : uint8_t { gradient_squares, advance_moments, apply };

/// One pass over element `i`. `Working` is a type that rounds to the nearest when made from a
/// float.
template <typename Working>
TWINSTEP_HOST_DEVICE void step_element(Pass pass, const StepSlice& s, int64_t i,
                                       const StepCoefficients& c, SquaredNorms& sums) {
  const auto square = [](double x) { return x * x; };
  if (pass == Pass::gradient_squares) {
    sums.u += square(s.gradient[i]);
  } else if (pass == Pass::advance_moments) {
    const float g = c.gradient_scale * s.gradient[i];
    s.m[i] = fmaf(c.beta1, s.m[i], c.m_rate * g);
    s.v[i] = fmaf(c.beta2, s.v[i], c.v_rate * g * g);
    s.gradient[i] = fmaf(s.decay, s.w[i], c.m_scale * s.m[i] / (sqrtf(c.v_scale * s.v[i]) + c.eps));
    sums.w += square(s.w[i]);
    sums.u += square(s.gradient[i]);
  } else {
    const float updated = fmaf(-s.step_size, s.gradient[i], s.w[i]);
    s.w[i] = updated;
    if (s.working != nullptr) static_cast<Working*>(s.working)[i] = Working(updated);
  }
}

}  // namespace twinstep::optimized
