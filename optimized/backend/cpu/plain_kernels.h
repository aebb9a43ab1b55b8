#pragma once

// What the Highway kernels replace, as LibTorch calls: the lower rungs of `bench`'s ladder, and
// what each kernel's benchmark stands beside.

#include "harness/spec/training_spec.h"
#include "optimized/backend/torch_kernels.h"

namespace twinstep::optimized {

class PlainKernels final : public TorchKernels {
 public:
  explicit PlainKernels(MatmulLibrary library) : library_(library) {}

  void matmul(const at::Tensor& out, const at::Tensor& a_w, const at::Tensor& b_w,
              bool accumulate) override;
  std::string matmul_library(at::ScalarType dtype) const override;

 private:
  at::Tensor fused_attention(const Attention& spec, const at::Tensor& q, const at::Tensor& k,
                             const at::Tensor& v) override;

  MatmulLibrary library_;
};

}  // namespace twinstep::optimized
