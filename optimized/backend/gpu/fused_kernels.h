#pragma once

#include "harness/spec/training_spec.h"
#include "optimized/backend/backend.h"
#include "optimized/backend/gpu/library_kernels.h"

namespace twinstep::optimized::gpu {

/// Launches the kernels of kernels/, and flash attention on views of `qkv`. Activations are in the
/// working precision. A shape that they do not take goes to the ATen calls.
class FusedKernels final : public LibraryKernels {
 public:
  FusedKernels(Backend& backend, Device& device, bool deterministic)
      : LibraryKernels(device, deterministic), backend_(backend) {}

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
  void activate(Activation kind, const at::Tensor& input, const at::Tensor& out_w) override;
  void activate_backward(Activation kind, const at::Tensor& input, const at::Tensor& d_out,
                         const at::Tensor& d_input_w) override;
  void loss(const ObjectiveSpec& objective, const at::Tensor& logits, const Targets& targets,
            const at::Tensor& losses, const at::Tensor& d_logits_w) override;

 private:
  HeadViews attention_gradients(const Attention& attention, const at::Tensor& d_output,
                                const at::Tensor& d_qkv) override;
  bool uses_flash(const Attention& attention) const;
  static FlashCall call_for(const Attention& attention, const PathGroup& group);
  HeadViews group_gradients(const Attention& attention, size_t index, const at::Tensor& d_output);
  SumScratch scratch();

  Backend& backend_;
  at::Tensor partial_sums_;
  at::Tensor arrivals_;
};

/// Those or the LibraryKernels, as the spec says.
std::unique_ptr<Kernels> make_kernels(const TrainingSpec& spec, Backend& backend, Device& device);

}  // namespace twinstep::optimized::gpu
