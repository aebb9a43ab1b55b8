#pragma once

// The passes of `StepKernels` over one slice, on the calling thread.

#include "optimized/backend/step_kernels.h"

namespace twinstep::optimized::simd {

double sum_of_squares(const float* values, int64_t size);
SquaredNorms advance_moments(const StepSlice& slice, const StepCoefficients& coefficients);
void apply(const StepSlice& slice, Precision working);

}  // namespace twinstep::optimized::simd
