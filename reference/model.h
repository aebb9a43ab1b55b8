#pragma once

#include "harness/io/tensor_map.h"
#include "harness/spec/flop_count.h"
#include "harness/spec/model_spec.h"

#include <functional>

namespace twinstep::reference {

/// Sees the terms of a gradient that is a sum over tokens, before they are summed:
/// terms[t] is added to row rows[t] of the parameter's gradient (row 0 of a vector).
using TermObserver =
    std::function<void(const std::string& name, const at::Tensor& rows, const at::Tensor& terms)>;

/// How the numbers are computed. None of it changes the function that is computed.
struct Arithmetic {
  /// Of weights and activations. As in transformers, a 16-bit model still takes its norms, rotary
  /// angles, softmax and loss in fp32.
  at::ScalarType dtype = at::kDouble;
  at::Device device = at::kCPU;
  /// LibTorch's fused attention, and in bf16 its LayerNorm, which keeps its statistics in bf16.
  /// They round in other places, and so give another sample of the noise.
  bool fused = false;
  /// Optional. What a product does to each operand, forward and backward, where that is narrower
  /// than `dtype`: tf32, or 16-bit products between fp32 activations.
  std::function<at::Tensor(const at::Tensor&)> round_operand;
  /// Optional. Called during backward for embeddings and the parameters of LayerNorm.
  TermObserver observe_terms;
  /// Optional. Stands for the rounding of the logits, before the loss reads them.
  std::function<at::Tensor(const at::Tensor&)> change_logits;
  /// Stands for the rounding of the sum in the loss's softmax, which is off by this share.
  double softmax_sum_error = 0;
  /// Whether logits are computed for the rows without a target too, as the textbook does.
  bool all_logits = true;
  /// Attention keeps at most this many scores at once, and computes them again for backward.
  int64_t most_scores = INT64_MAX;
};

/// A transformer on one document, as the textbook writes it. Autograd supplies the backward pass.
class Model {
 public:
  /// Refers to `spec`. With only some of the weights, only the parts that use those can be called.
  Model(const ModelSpec& spec, const TensorMap& weights, Arithmetic arithmetic);

  /// ids [n] -> logits [n, vocab], in fp32 or wider. With `rows`, only those.
  at::Tensor logits(const at::Tensor& ids, const at::Tensor& rows = {});

  // Its parts, for those who take one at a time. All have a row for each token.
  at::Tensor embed(const at::Tensor& ids);
  at::Tensor block(size_t index, const at::Tensor& input);
  at::Tensor norm(const std::string& module, const at::Tensor& x);
  at::Tensor linear(const std::string& module, const at::Tensor& x);
  /// From the projections q, k and v to the input of the last one.
  at::Tensor mix(size_t index, const std::vector<at::Tensor>& qkv);
  /// Of one projection, or of the gate and up.
  static at::Tensor activate(const MlpSpec& spec, const std::vector<at::Tensor>& in);
  at::Tensor head(const at::Tensor& x);

  /// The leaves that backward puts gradients on.
  const TensorMap& weights() const { return weights_; }

  /// Multiply-adds since `logits` was last called, from the shapes of its products.
  struct Work {
    FlopCount blocks;
    FlopCount head_per_row;
  };
  const Work& work() const { return work_; }

 private:
  at::Tensor attention(size_t index, const at::Tensor& x);
  at::Tensor mlp(const std::string& layer, const MlpSpec& spec, const at::Tensor& x);

  at::Tensor product(const at::Tensor& a, const at::Tensor& b) const;
  at::Tensor look_up(const std::string& module, const at::Tensor& ids);
  std::vector<at::Tensor> project(const std::string& layer, const std::vector<std::string>& modules,
                                  const std::vector<int64_t>& widths, const at::Tensor& x);
  at::Tensor attend_from(const AttentionSpec& spec, const at::Tensor& q, const at::Tensor& keys,
                         const at::Tensor& values) const;
  at::Tensor attend(const AttentionSpec& spec, const at::Tensor& q, const at::Tensor& k,
                    const at::Tensor& v);
  at::Tensor for_each_token(const std::string& name, int64_t tokens);
  void observe(const std::string& name, const at::Tensor& rows, const at::Tensor& values);

  const ModelSpec& spec_;
  const ModuleNames& names_;
  Arithmetic arithmetic_;
  at::ScalarType wide_;  // fp32, or fp64 in an fp64 model
  TensorMap weights_;
  Work work_;
};

}  // namespace twinstep::reference
