#pragma once

#include "optimized/optimizer/step_kernels.h"

namespace twinstep::optimized {

/// The Highway kernels on all threads. Results do not depend on the number of threads.
class CpuStepKernels final : public StepKernels {
 public:
  double gradient_squares(std::span<const StepSlice> slices) override;
  std::vector<SquaredNorms> advance_moments(std::span<const StepSlice> slices,
                                            const StepCoefficients& coefficients) override;
  void apply(std::span<const StepSlice> slices, const StepCoefficients& coefficients,
             Precision working_precision) override;
};

}  // namespace twinstep::optimized
