#pragma once

#include "harness/faults/fault.h"
#include "optimized/model/transformer.h"

namespace twinstep::faults {

/// The back end's kernels, of which a fault overrides some.
class BrokenKernels : public Kernels {
 public:
  explicit BrokenKernels(const Assembly& assembly) : right(assembly.backend.kernels()) {}

  virtual void begin(const MicroBatch& /*batch*/) {}

  void matmul(const at::Tensor& out, const at::Tensor& a_w, const at::Tensor& b_w,
              bool accumulate) override {
    right.matmul(out, a_w, b_w, accumulate);
  }
  void matmul_with_bias(const at::Tensor& out, const at::Tensor& x_w, const at::Tensor& weight_w,
                        const at::Tensor& bias_w) override {
    right.matmul_with_bias(out, x_w, weight_w, bias_w);
  }
  void add_column_sums(const at::Tensor& sums, const at::Tensor& terms) override {
    right.add_column_sums(sums, terms);
  }
  void look_up(const at::Tensor& out, const at::Tensor& table_w, const at::Tensor& indices,
               double scale, bool accumulate) override {
    right.look_up(out, table_w, indices, scale, accumulate);
  }
  void add_rows(const at::Tensor& table, const at::Tensor& indices, const at::Tensor& order,
                const at::Tensor& rows, double scale) override {
    right.add_rows(table, indices, order, rows, scale);
  }
  void norm(const Norm& norm, const Residual& terms, const at::Tensor& out) override {
    right.norm(norm, terms, out);
  }
  void norm_backward(const Norm& norm, const NormGradients& d) override {
    right.norm_backward(norm, d);
  }
  void prepare_heads(const HeadSteps& steps, const at::Tensor& qkv) override {
    right.prepare_heads(steps, qkv);
  }
  void prepare_heads_backward(const HeadSteps& steps, const HeadViews& d_prepared,
                              const at::Tensor& d_qkv,
                              std::span<const at::Tensor> d_gains) override {
    right.prepare_heads_backward(steps, d_prepared, d_qkv, d_gains);
  }
  void attend(Attention& attention) override { right.attend(attention); }
  HeadViews attend_backward(const Attention& attention, const at::Tensor& d_output,
                            const at::Tensor& d_qkv) override {
    return right.attend_backward(attention, d_output, d_qkv);
  }
  void activate(Activation kind, const at::Tensor& input, const at::Tensor& out_w) override {
    right.activate(kind, input, out_w);
  }
  void activate_backward(Activation kind, const at::Tensor& input, const at::Tensor& d_out,
                         const at::Tensor& d_input_w) override {
    right.activate_backward(kind, input, d_out, d_input_w);
  }
  void loss(const ObjectiveSpec& objective, const at::Tensor& logits, const Targets& targets,
            const at::Tensor& losses, const at::Tensor& d_logits_w) override {
    right.loss(objective, logits, targets, losses, d_logits_w);
  }
  std::string matmul_library(at::ScalarType dtype) const override {
    return right.matmul_library(dtype);
  }

  Kernels& right;
};

/// Has the model run on a class that derives from BrokenKernels.
template <typename Broken>
void use_kernels(Assembly& assembly) {
  const std::shared_ptr<BrokenKernels> kernels = std::make_shared<Broken>(assembly);
  const auto model = std::make_shared<Transformer>(assembly.spec, assembly.backend, *kernels);
  assembly.parts.model = [kernels, model](const MicroBatch& batch, double factor,
                                          WeightStore& weights, GradientStore& gradients) {
    kernels->begin(batch);
    return model->forward_backward(batch, factor, weights, gradients);
  };
}

}  // namespace twinstep::faults
