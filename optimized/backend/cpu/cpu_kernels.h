#pragma once

#include "harness/spec/training_spec.h"
#include "optimized/backend/torch_kernels.h"

namespace twinstep::optimized {

/// Spreads the Highway kernels of simd/ over the threads.
class CpuKernels final : public TorchKernels {
 public:
  explicit CpuKernels(MatmulLibrary library) : library_(library) {}

  void matmul(const at::Tensor& out, const at::Tensor& a_w, const at::Tensor& b_w,
              bool accumulate) override;
  void matmul_with_bias(const at::Tensor& out, const at::Tensor& x_w, const at::Tensor& weight_w,
                        const at::Tensor& bias_w) override;
  void add_rows(const at::Tensor& table, const at::Tensor& indices, const at::Tensor& order,
                const at::Tensor& rows, double scale) override;
  void norm(const Norm& norm, const Residual& terms, const at::Tensor& out) override;
  void norm_backward(const Norm& norm, const NormGradients& d) override;
  void attend(Attention& attention) override;
  HeadViews attend_backward(const Attention& attention, const at::Tensor& d_output,
                            const at::Tensor& d_qkv) override;
  void activate(Activation kind, const at::Tensor& input, const at::Tensor& out_w) override;
  void activate_backward(Activation kind, const at::Tensor& input, const at::Tensor& d_out,
                         const at::Tensor& d_input_w) override;
  void loss(const ObjectiveSpec& objective, const at::Tensor& logits, const Targets& targets,
            const at::Tensor& losses, const at::Tensor& d_logits_w) override;
  std::string matmul_library(at::ScalarType dtype) const override;

 private:
  void rotate(const at::Tensor& qkv, const HeadShape& shape, const at::Tensor& cos_sin,
              bool backward) override;

  MatmulLibrary library_;
  std::vector<float> partial_sums_;
};

}  // namespace twinstep::optimized
