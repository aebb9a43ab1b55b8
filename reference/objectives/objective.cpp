#include "reference/objectives/objective.h"

#include "reference/objectives/cross_entropy.h"
#include "reference/objectives/policy_gradient.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>

#include <cmath>

namespace twinstep::reference {

at::Tensor Targets::rows() const { return (ids != kIgnoredLabel).nonzero().flatten(); }

// Position i predicts label i + 1; the last position predicts nothing.
Targets targets_of(const Document& document) {
  std::vector<int64_t> ids(document.labels.begin() + 1, document.labels.end());
  ids.push_back(kIgnoredLabel);
  std::vector<double> rollouts;
  size_t target = 0;
  const auto given = [&](const auto& values) {
    return values.empty() ? NAN : static_cast<double>(values.at(target));
  };
  for (const int64_t id : ids) {
    if (id == kIgnoredLabel) {
      rollouts.insert(rollouts.end(), {0, NAN, NAN});
      continue;
    }
    rollouts.insert(rollouts.end(),
                    {document.advantage, given(document.old_log_probs), given(document.clipped)});
    ++target;
  }
  return {at::tensor(ids), at::tensor(rollouts).view({-1, 3})};
}

at::Tensor target_losses(const ObjectiveSpec& objective, const at::Tensor& logits,
                         const Targets& targets, double softmax_sum_error) {
  const at::Tensor ids = targets.ids.to(logits.device());
  at::Tensor losses = cross_entropy(objective, logits, ids);
  if (softmax_sum_error != 0) {
    // With an error e, the loss grows by e, and its gradient is (1 - e) softmax - one_hot.
    const at::Tensor log_sum = logits.logsumexp(-1);
    losses = losses + softmax_sum_error * (log_sum.detach() - log_sum + 1) * (ids != kIgnoredLabel);
  }
  if (objective.loss == Loss::cross_entropy) return losses;
  return policy_gradient(objective, -losses, targets.rollouts.to(losses.options()));
}

}  // namespace twinstep::reference
