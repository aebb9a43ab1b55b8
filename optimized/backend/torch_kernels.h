#pragma once

#include "optimized/backend/kernels.h"

namespace twinstep::optimized {

/// LibTorch's attention on one branch at a time, which autograd can differentiate. q, k, v and
/// the result are [rows, heads, d].
at::Tensor attend_by_branch(const HeadViews& qkv, Branches branches, int64_t window, double scale);

/// The kernels but `matmul` as ATen calls, on any device: `fused_kernels = false`. The fused
/// kernels derive from these, and leave to them what they have nothing better for.
class TorchKernels : public Kernels {
 public:
  void matmul_with_bias(const at::Tensor& out, const at::Tensor& x_w, const at::Tensor& weight_w,
                        const at::Tensor& bias_w) override;
  void add_column_sums(const at::Tensor& sums, const at::Tensor& terms) override;
  void look_up(const at::Tensor& out, const at::Tensor& table_w, const at::Tensor& indices,
               double scale, bool accumulate) override;
  void add_rows(const at::Tensor& table, const at::Tensor& indices, const at::Tensor& order,
                const at::Tensor& rows, double scale) override;
  void norm(const Norm& norm, const Residual& terms, const at::Tensor& out) override;
  void norm_backward(const Norm& norm, const NormGradients& d) override;
  void prepare_heads(const HeadSteps& steps, const at::Tensor& qkv) override;
  void prepare_heads_backward(const HeadSteps& steps, const HeadViews& d_prepared,
                              const at::Tensor& d_qkv,
                              std::span<const at::Tensor> d_gains) override;
  void attend(Attention& attention) override;
  HeadViews attend_backward(const Attention& attention, const at::Tensor& d_output,
                            const at::Tensor& d_qkv) override;
  void activate(Activation kind, const at::Tensor& input, const at::Tensor& out_w) override;
  void activate_backward(Activation kind, const at::Tensor& input, const at::Tensor& d_out,
                         const at::Tensor& d_input_w) override;
  void loss(const ObjectiveSpec& objective, const at::Tensor& logits, const Targets& targets,
            const at::Tensor& losses, const at::Tensor& d_logits_w) override;

 protected:
  /// Turns the queries and keys in place. The gradient is the same turn with `backward` set.
  virtual void rotate(const at::Tensor& qkv, const HeadShape& shape, const at::Tensor& cos_sin,
                      bool backward);

  /// For an operator that does not tell its tiles: `products` over the pairs that are not masked.
  void tally_attention(const Attention& attention, int products);

  /// The attention that `spec` describes, through operators that autograd can differentiate.
  /// q, k, v and the result are contiguous [rows, heads, d], with d a multiple of 8. Unless it is
  /// overridden, it takes one branch at a time.
  virtual at::Tensor fused_attention(const Attention& spec, const at::Tensor& q,
                                     const at::Tensor& k, const at::Tensor& v);
};

}  // namespace twinstep::optimized
