#include "reference/gradient.h"

#include "reference/objectives/objective.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

namespace twinstep::reference {

std::vector<double> target_weights(const std::vector<Document>& documents, Weighting weighting) {
  // The loss is a mean over the targets, or over the documents that have one.
  int64_t denominator = 0;
  for (const Document& document : documents) {
    const int64_t targets = document.targets();
    denominator += weighting == Weighting::token ? targets : std::min<int64_t>(targets, 1);
  }
  std::vector<double> weights;
  weights.reserve(documents.size());
  for (const Document& document : documents) {
    const int64_t own_targets = weighting == Weighting::sequence ? document.targets() : 1;
    weights.push_back(1 / static_cast<double>(std::max<int64_t>(own_targets * denominator, 1)));
  }
  return weights;
}

LossAndGradient loss_and_gradient(const ModelSpec& spec, const TensorMap& weights,
                                  const std::vector<Document>& documents,
                                  const ObjectiveSpec& objective, const Arithmetic& arithmetic,
                                  double loss_scale) {
  Model model(spec, weights, arithmetic);
  LossAndGradient result;
  for (const auto& [name, weight] : model.weights()) {
    result.gradient[name] = at::zeros_like(weight, at::promoteTypes(arithmetic.dtype, at::kFloat));
  }

  const std::vector<double> weights_of_targets = target_weights(documents, objective.weighting);
  std::vector<at::Tensor> terms{at::zeros({0}, at::kDouble)};
  for (size_t i = 0; i < documents.size(); ++i) {
    const Document& document = documents[i];
    Targets targets = targets_of(document);
    at::Tensor rows;
    if (!arithmetic.all_logits) {
      rows = targets.rows().to(arithmetic.device);
      targets = targets.of_rows(targets.rows());
    }
    const at::Tensor logits =
        model.logits(at::tensor(document.input_ids).to(arithmetic.device), rows);
    // 2 FLOPs a multiply-add, and backward costs twice the forward.
    result.needed_flops +=
        6 * (model.work().blocks + model.work().head_per_row * document.targets());
    if (document.targets() == 0) continue;

    const at::Tensor losses = target_losses(
        objective, arithmetic.change_logits ? arithmetic.change_logits(logits) : logits, targets,
        arithmetic.softmax_sum_error);
    const double weight = weights_of_targets[i];
    (losses.sum() * (weight * loss_scale)).backward();

    terms.push_back(losses.detach().to(at::kCPU, at::kDouble).index_select(0, targets.rows()) *
                    weight);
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
