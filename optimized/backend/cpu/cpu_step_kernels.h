#pragma once

#include "optimized/backend/step_kernels.h"

namespace twinstep::optimized {

/// The Highway kernels, on all threads.
class CpuStepKernels final : public StepKernels {
 public:
  CpuStepKernels() : StepKernels(/*chunk_size=*/16384) {}

 private:
  void run(Pass pass, std::span<const StepSlice> chunks, const StepCoefficients& coefficients,
           Precision working, std::span<SquaredNorms> sums) override;
};

/// For state on the host: those, or unless `fused` the ATen calls.
std::unique_ptr<StepKernels> make_host_step_kernels(bool fused);

}  // namespace twinstep::optimized
