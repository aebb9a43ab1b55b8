#pragma once

#include "optimized/backend/kernels.h"

namespace twinstep::optimized {

/// The kernels as ATen calls, on any device. The CUDA back end is these with its own products and
/// fused attention; on the CPU they are `fused_kernels = false`.
class TorchKernels : public Kernels {
 public:
  void add_rows(const at::Tensor& table, const at::Tensor& indices, const at::Tensor& rows) final;
  void norm(const Norm& norm, double eps, const at::Tensor& out) final;
  void norm_backward(const Norm& norm, const NormGradients& d) final;
  void rotate(const at::Tensor& qkv, const HeadShape& shape, const at::Tensor& cos_sin,
              bool backward) final;
  void attend(Attention& attention) final;
  void attend_backward(const Attention& attention, const at::Tensor& d_output,
                       const at::Tensor& d_qkv) final;
  void activate(Activation kind, const at::Tensor& input, const at::Tensor& out_w) final;
  void activate_backward(Activation kind, const at::Tensor& input, const at::Tensor& d_out,
                         const at::Tensor& d_input_w) final;
  void cross_entropy(const ObjectiveSpec& objective, const at::Tensor& logits,
                     const at::Tensor& targets, const at::Tensor& weights, const at::Tensor& losses,
                     const at::Tensor& d_logits_w) final;

 protected:
  /// The attention that `spec` describes, through operators that autograd can differentiate.
  /// q, k, v and the result are contiguous [rows, heads, d], with d a multiple of 8. Unless it is
  /// overridden, it takes one document at a time.
  virtual at::Tensor fused_attention(const Attention& spec, const at::Tensor& q,
                                     const at::Tensor& k, const at::Tensor& v);
};

}  // namespace twinstep::optimized
