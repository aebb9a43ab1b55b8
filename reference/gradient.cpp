#include "reference/gradient.h"

#include "reference/objectives/cross_entropy.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

namespace twinstep::reference {
namespace {

// What the loss is a mean over: targets, or documents that have one.
int64_t denominator_of(const std::vector<Document>& documents, Weighting weighting) {
  int64_t denominator = 0;
  for (const Document& document : documents) {
    const int64_t targets = document.targets();
    denominator += weighting == Weighting::token ? targets : std::min<int64_t>(targets, 1);
  }
  return denominator;
}

}  // namespace

LossAndGradient loss_and_gradient(const ModelSpec& spec, const TensorMap& weights,
                                  const std::vector<Document>& documents,
                                  const ObjectiveSpec& objective, const Arithmetic& arithmetic,
                                  double loss_scale) {
  Model model(spec, weights, arithmetic);
  LossAndGradient result;
  for (const auto& [name, weight] : model.weights()) {
    result.gradient[name] = at::zeros_like(weight, at::promoteTypes(arithmetic.dtype, at::kFloat));
  }

  const Weighting weighting = objective.weighting;
  const int64_t denominator = denominator_of(documents, weighting);
  std::vector<at::Tensor> terms{at::zeros({0}, at::kDouble)};
  for (const Document& document : documents) {
    const at::Tensor logits = model.logits(at::tensor(document.input_ids).to(arithmetic.device));
    // 2 FLOPs a multiply-add, and backward costs twice the forward.
    result.needed_flops +=
        6 * (model.work().blocks + model.work().head_per_row * document.targets());
    if (document.targets() == 0) continue;

    // Position i predicts label i + 1; the last position predicts nothing.
    at::Tensor labels = at::tensor(document.labels).roll(-1);
    labels[-1] = kIgnoredLabel;
    labels = labels.to(arithmetic.device);
    const at::Tensor losses = cross_entropy(
        objective, arithmetic.change_logits ? arithmetic.change_logits(logits) : logits, labels);
    const int64_t own_targets = weighting == Weighting::sequence ? document.targets() : 1;
    const double weight = 1 / static_cast<double>(own_targets * denominator);
    (losses.sum() * (weight * loss_scale)).backward();

    terms.push_back(
        losses.detach().masked_select(labels != kIgnoredLabel).to(at::kCPU, at::kDouble) * weight);
    for (const auto& [name, leaf] : model.weights()) {
      result.gradient[name].add_(leaf.grad(), 1 / loss_scale);
      leaf.mutable_grad().reset();
    }
  }
  result.loss_terms = at::cat(terms);
  result.loss = result.loss_terms.sum().item<double>();
  return result;
}

}  // namespace twinstep::reference
