#pragma once

#include "optimized/backend/step_kernels.h"
#include "optimized/backend/torch_kernels.h"

namespace twinstep::optimized {

/// Products through cuBLAS, and LibTorch's variable-length fused attention.
class CudaKernels final : public TorchKernels {
 public:
  void matmul(const at::Tensor& out, const at::Tensor& a_w, const at::Tensor& b_w,
              bool accumulate) override;
  std::string matmul_library(at::ScalarType) const override { return "cublas"; }

 private:
  at::Tensor fused_attention(const Attention& spec, const at::Tensor& q, const at::Tensor& k,
                             const at::Tensor& v) override;

  // The last micro-batch's bounds, uploaded once for all its layers.
  std::vector<int> bounds_;
  at::Tensor device_bounds_;
};

/// The multi-tensor kernels of lamb.cu, for state that stays on the device.
class CudaStepKernels final : public StepKernels {
 public:
  CudaStepKernels() : StepKernels(/*chunk_size=*/32768) {}

 private:
  void run(Pass pass, std::span<const StepSlice> chunks, const StepCoefficients& coefficients,
           Precision working, std::span<SquaredNorms> sums) override;
};

}  // namespace twinstep::optimized
