#pragma once

#include "harness/contract/precision.h"

#include <cstdint>
#include <span>
#include <vector>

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
  const float* gradient;
  void* working;  // takes the new weights in working precision; null where that is `w` itself
  int64_t size;
  float decay;
  float step_size;  // the rate times the trust ratio; read by `apply` alone

  /// Elements [begin, begin + count).
  StepSlice part(int64_t begin, int64_t count, Precision working_precision) const {
    const int64_t bytes = begin * bytes_per_element(working_precision);
    void* working_part = working == nullptr ? nullptr : static_cast<char*>(working) + bytes;
    return {w + begin,    m + begin, v + begin, gradient + begin,
            working_part, count,     decay,     step_size};
  }
};

struct SquaredNorms {
  double w = 0;
  double u = 0;
};

/// LAMB in two passes over memory, each over many tensors at once. The trust ratio needs the norms
/// of whole tensors, so it comes between them. AdamW is the same with a ratio of 1.
class StepKernels {
 public:
  virtual ~StepKernels() = default;

  /// The sum of squares of the slices' gradients, summed in fp64.
  virtual double gradient_squares(std::span<const StepSlice> slices) = 0;
  /// The first pass: updates m and v, and returns each slice's squared norms.
  virtual std::vector<SquaredNorms> advance_moments(std::span<const StepSlice> slices,
                                                    const StepCoefficients& coefficients) = 0;
  /// The second pass: computes u again, which is cheaper than storing it, and updates w.
  virtual void apply(std::span<const StepSlice> slices, const StepCoefficients& coefficients,
                     Precision working_precision) = 0;
};

}  // namespace twinstep::optimized
