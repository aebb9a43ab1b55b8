#include "reference/objectives/cross_entropy.h"

#include "harness/spec/document.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cross_entropy_loss.h>

namespace twinstep::reference {

at::Tensor cross_entropy(const ObjectiveSpec& objective, const at::Tensor& logits,
                         const at::Tensor& labels) {
  at::Tensor losses = at::cross_entropy_loss(logits, labels, {}, at::Reduction::None, kIgnoredLabel,
                                             objective.label_smoothing);
  if (objective.z_loss == 0) return losses;
  return losses + objective.z_loss * logits.logsumexp(-1).square() * (labels != kIgnoredLabel);
}

}  // namespace twinstep::reference
