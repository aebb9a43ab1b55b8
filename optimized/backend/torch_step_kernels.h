#pragma once

#include "optimized/backend/step_kernels.h"

#include <c10/core/Device.h>

namespace twinstep::optimized {

/// A loop over whole tensors, with an ATen call and a pass over memory for each operation:
/// `fused_optimizer = false`.
class TorchStepKernels final : public StepKernels {
 public:
  explicit TorchStepKernels(c10::Device device)
      : StepKernels(/*chunk_size=*/int64_t{1} << 40), device_(device) {}

 private:
  void run(Pass pass, std::span<const StepSlice> chunks, const StepCoefficients& coefficients,
           Precision working, std::span<SquaredNorms> sums) override;

  c10::Device device_;
};

}  // namespace twinstep::optimized
