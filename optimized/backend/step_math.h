#pragma once

// What the optimizer's kernels are given. nvcc reads this, so it has nothing of LibTorch.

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

/// |w| / |u|, or 1 where either is zero.
TWINSTEP_HOST_DEVICE inline double trust_ratio(const SquaredNorms& norms) {
  return norms.w == 0 || norms.u == 0 ? 1 : sqrt(norms.w / norms.u);
}

/// How a tensor's step size follows from its trust ratio.
struct TrustRule {
  double rate = 0;
  double lowest = 0;  // the ratio is kept within these
  double highest = INFINITY;
  bool exempts_all = false;  // an exempt tensor's ratio is 1
  bool exempts_undecayed = false;

  TWINSTEP_HOST_DEVICE float step_size(double ratio, float decay) const {
    if (exempts_all || (exempts_undecayed && decay == 0)) return static_cast<float>(rate);
    return static_cast<float>(rate * (ratio < lowest ? lowest : ratio > highest ? highest : ratio));
  }
};

}  // namespace twinstep::optimized
