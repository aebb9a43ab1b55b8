#include "harness/replay/blockwise.h"

#include "harness/io/paging.h"
#include "harness/spec/step_record.h"
#include "reference/objectives/objective.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

namespace twinstep {
namespace {

using reference::Model;

constexpr double kMostTextbookBytes = 1 << 30;
constexpr double kTextbookCopies = 3;  // of the weights: themselves, their gradient, and its sum

/// The parts are the embeddings, each block, and the head. One tensor for each document lies
/// between two of them.
class BlockwiseRun {
 public:
  BlockwiseRun(const ModelSpec& spec, const TensorMap& weights,
               const std::vector<Document>& documents, const reference::Arithmetic& arithmetic,
               double loss_scale)
      : spec_(spec),
        weights_(weights),
        documents_(documents),
        arithmetic_(arithmetic),
        loss_scale_(loss_scale),
        parts_(parameter_groups(spec)) {
    if (spec.tied_head) parts_.back().push_back(parts_.front().front());
    for (const Parameter& each : parameters_of(spec)) {
      result_.gradient[each.name] =
          lasting_empty(each.shape, at::promoteTypes(arithmetic.dtype, at::kFloat)).zero_();
    }
  }

  reference::LossAndGradient run(const ObjectiveSpec& objective) {
    std::vector<Rows> inputs(1, Rows(documents_.size()));  // of each part
    for (size_t part = 0; part + 1 < parts_.size(); ++part)
      inputs.push_back(forward(part, inputs.back()));
    Rows gradients = loss_backward(objective, inputs.back());
    for (size_t part = parts_.size() - 1; part-- > 0;) {
      inputs.pop_back();
      backward(part, inputs.back(), gradients);
    }
    return std::move(result_);
  }

 private:
  using Rows = std::vector<at::Tensor>;

  Model model_of(size_t part) const { return {spec_, only(weights_, parts_[part]), arithmetic_}; }
  static at::Tensor kept(const at::Tensor& x) { return lasting_copy(x, x.scalar_type()); }
  at::Tensor leaf_of(const at::Tensor& x) const {
    return x.defined() ? x.to(arithmetic_.device).detach().requires_grad_() : x;
  }

  at::Tensor apply(Model& model, size_t part, size_t document, const at::Tensor& x) const {
    if (part > 0) return model.block(part - 1, x);
    return model.embed(at::tensor(documents_[document].input_ids).to(arithmetic_.device));
  }

  Rows forward(size_t part, const Rows& inputs) {
    const at::NoGradGuard no_graph;
    Model model = model_of(part);
    Rows outputs;
    for (size_t i = 0; i < inputs.size(); ++i)
      outputs.push_back(kept(apply(model, part, i, leaf_of(inputs[i]))));
    result_.needed_flops += 6 * model.work().blocks;
    return outputs;
  }

  void backward(size_t part, const Rows& inputs, Rows& gradients) {
    Model model = model_of(part);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (documents_[i].targets() == 0) continue;
      const at::Tensor x = leaf_of(inputs[i]);
      apply(model, part, i, x).backward(gradients[i].to(arithmetic_.device));
      if (part > 0) gradients[i] = kept(x.grad());
      collect(model);
    }
  }

  // Of the rows that have a target.
  Rows loss_backward(const ObjectiveSpec& objective, const Rows& inputs) {
    Model model = model_of(parts_.size() - 1);
    const std::vector<double> weights = reference::target_weights(documents_, objective.weighting);
    const int64_t at_once =
        std::max<int64_t>(kLogitsOverScores * arithmetic_.most_scores / spec_.vocab_size, 1);
    Rows gradients(inputs.size());
    Rows terms{at::zeros({0}, at::kDouble)};
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (documents_[i].targets() == 0) continue;
      gradients[i] = kept(at::zeros_like(inputs[i]));
      const reference::Targets targets = reference::targets_of(documents_[i]);
      for (const at::Tensor& rows : targets.rows().split(at_once)) {
        const at::Tensor x = leaf_of(inputs[i].index_select(0, rows));
        at::Tensor logits = model.head(model.norm(spec_.names.final_norm, x))
                                .to(at::promoteTypes(arithmetic_.dtype, at::kFloat));
        if (arithmetic_.change_logits) logits = arithmetic_.change_logits(logits);
        const at::Tensor losses = reference::target_losses(objective, logits, targets.of_rows(rows),
                                                           arithmetic_.softmax_sum_error);
        (losses.sum() * (weights[i] * loss_scale_)).backward();
        terms.push_back(losses.detach().to(at::kCPU, at::kDouble) * weights[i]);
        gradients[i].index_copy_(0, rows, x.grad().cpu());
        collect(model);
      }
      result_.needed_flops += 6 * model.work().head_per_row * documents_[i].targets();
    }
    result_.loss_terms = at::cat(terms);
    result_.loss = result_.loss_terms.sum().item<double>();
    return gradients;
  }

  void collect(const Model& model) {
    for (const auto& [name, leaf] : model.weights()) {
      result_.gradient[name].add_(leaf.grad().cpu(), 1 / loss_scale_);
      leaf.mutable_grad().reset();
    }
  }

  // Each piece of the logits costs a pass over the head's gradient.
  static constexpr int64_t kLogitsOverScores = 4;

  const ModelSpec& spec_;
  const TensorMap& weights_;
  const std::vector<Document>& documents_;
  const reference::Arithmetic& arithmetic_;
  double loss_scale_;
  std::vector<std::vector<Parameter>> parts_;
  reference::LossAndGradient result_;
};

}  // namespace

// Autograd keeps each layer's attention weights and rows. Three more matrices of attention weights,
// and three of logits, exist for a moment.
double reference_activations(const ModelSpec& model, const std::vector<Document>& documents) {
  int64_t longest = 0;
  for (const Document& document : documents) longest = std::max(longest, document.length());
  int64_t per_token = 3 * (model.layers[0].attention.heads * longest + model.vocab_size);
  for (const LayerSpec& layer : model.layers) {
    per_token += layer.attention.heads * longest + 12 * model.hidden_size + 4 * layer.mlp.size;
  }
  return static_cast<double>(per_token) * static_cast<double>(longest);
}

reference::LossAndGradient gradient_by_blocks(const ModelSpec& spec, const TensorMap& weights,
                                              const std::vector<Document>& documents,
                                              const ObjectiveSpec& objective,
                                              reference::Arithmetic arithmetic, double loss_scale,
                                              int64_t at_once) {
  arithmetic.most_scores = at_once;
  return BlockwiseRun(spec, weights, documents, arithmetic, loss_scale).run(objective);
}

reference::LossAndGradient reference_gradient(const ModelSpec& spec, const TensorMap& weights,
                                              const std::vector<Document>& documents,
                                              const ObjectiveSpec& objective,
                                              reference::Arithmetic arithmetic, double loss_scale) {
  const double values = reference_activations(spec, documents) +
                        kTextbookCopies * static_cast<double>(parameter_count(spec));
  arithmetic.all_logits = false;
  if (sizeof(double) * values <= kMostTextbookBytes)
    return reference::loss_and_gradient(spec, weights, documents, objective, arithmetic,
                                        loss_scale);
  if (arithmetic.dtype == at::kDouble && at::hasCUDA()) arithmetic.device = at::kCUDA;
  return gradient_by_blocks(spec, weights, documents, objective, std::move(arithmetic), loss_scale);
}

}  // namespace twinstep
