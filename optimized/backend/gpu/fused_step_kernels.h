#pragma once

#include "optimized/backend/backend.h"
#include "optimized/backend/gpu/device.h"

namespace twinstep::optimized::gpu {

/// Launches the kernels of kernels/lamb.cuh, for state that stays on the device.
class FusedStepKernels final : public StepKernels {
 public:
  FusedStepKernels(Backend& backend, Device& device)
      : StepKernels(kStepChunk), backend_(backend), device_(device) {}

  bool can_be_resident() const override { return true; }
  std::unique_ptr<ResidentStep> make_resident(std::span<const StepSlice> slices,
                                              Precision working) override;

 private:
  /// Uploads its chunks and waits for their sums.
  void run(Pass pass, std::span<const StepSlice> chunks, const StepCoefficients& coefficients,
           Precision working, std::span<SquaredNorms> sums) override;

  Backend& backend_;
  Device& device_;
};

}  // namespace twinstep::optimized::gpu
