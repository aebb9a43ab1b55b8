#include "optimized/backend/cpu/cpu_step_kernels.h"

#include "optimized/backend/cpu/simd/lamb.h"
#include "optimized/backend/torch_step_kernels.h"

#include <ATen/Parallel.h>

namespace twinstep::optimized {

void CpuStepKernels::run(Pass pass, std::span<const StepSlice> chunks,
                         const StepCoefficients& coefficients, Precision working,
                         std::span<SquaredNorms> sums) {
  at::parallel_for(0, std::ssize(chunks), 4, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (pass == Pass::gradient_squares) {
        sums[i].u = simd::sum_of_squares(chunks[i].gradient, chunks[i].size);
      } else if (pass == Pass::advance_moments) {
        sums[i] = simd::advance_moments(chunks[i], coefficients);
      } else {
        simd::apply(chunks[i], working);
      }
    }
  });
}

std::unique_ptr<StepKernels> make_host_step_kernels(bool fused) {
  if (fused) return std::make_unique<CpuStepKernels>();
  return std::make_unique<TorchStepKernels>(at::kCPU);
}

}  // namespace twinstep::optimized
