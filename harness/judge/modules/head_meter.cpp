#include "harness/judge/modules/head_meter.h"

#include "reference/objectives/cross_entropy.h"
#include "reference/objectives/objective.h"
#include "reference/objectives/policy_gradient.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/stack.h>

namespace twinstep {
namespace {

constexpr double kTie = 0x1p-13;  // relative: some roundings of a logit that may be some hundreds

at::Tensor log_probs_of(const TappedPart& head) {
  return -reference::cross_entropy({}, head.values.at(Point::logits).to(at::kDouble),
                                   head.rows.ids);
}

}  // namespace

void settle_ties(const ObjectiveSpec& objective, TappedPart& head) {
  if (!objective.takes_rollouts()) return;
  const at::Tensor ratio = (log_probs_of(head) - head.rows.rollouts.select(1, 1)).exp();
  const auto is_near = [&](double bound) { return (ratio - bound).abs() < kTie * bound; };
  const at::Tensor tied = is_near(1 - objective.epsilon) | is_near(1 + objective.epsilon_high);
  const at::Tensor clipped = (head.gradients.at(Point::logits) == 0).all(1);
  head.rows.rollouts.select(1, 2).copy_(clipped).masked_fill_(~tied, NAN);
}

at::Tensor cross_entropy_weights(const ObjectiveSpec& objective, const TappedPart& head) {
  if (!objective.takes_rollouts()) return head.rows.weights;
  const at::AutoGradMode with_graph(true);
  const at::Tensor log_probs = log_probs_of(head).detach().requires_grad_();
  reference::policy_gradient(objective, log_probs, head.rows.rollouts).backward(head.rows.weights);
  return -log_probs.grad();
}

// A logit's gradient is rounded relatively, so each is weighed by its own size, and all count
// alike. Against the truth as it would be rounded, roundings that are all the same bias nothing.
at::Tensor read_target_weights(const TrainingSpec& spec, const TappedPart& head) {
  const at::AutoGradMode with_graph(true);
  const at::Tensor& found = head.gradients.at(Point::logits);
  const at::Tensor logits = head.values.at(Point::logits).to(at::kDouble).detach().requires_grad_();
  reference::target_losses(spec.objective, logits, {head.rows.ids, head.rows.rollouts})
      .backward(head.rows.weights);
  const at::Tensor& truth = logits.grad();
  const at::Tensor terms = logits.detach().softmax(-1).scatter(1, head.rows.ids.unsqueeze(1), 1) +
                           spec.objective.label_smoothing / static_cast<double>(logits.size(1));
  const double least_normal = found.dtype() == at::kHalf ? 0x1p-14 : 0x1p-100;
  const at::Tensor trust =
      truth /
      (terms * cross_entropy_weights(spec.objective, head).abs().unsqueeze(1) + least_normal)
          .square();
  const auto along = [&](const at::Tensor& x) { return (x.to(at::kDouble) * trust).sum(1); };
  return at::stack({along(found), along(truth.to(found.dtype())), along(truth)});
}

}  // namespace twinstep
