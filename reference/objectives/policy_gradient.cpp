#include "reference/objectives/policy_gradient.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

namespace twinstep::reference {

at::Tensor policy_gradient(const ObjectiveSpec& objective, const at::Tensor& log_probs,
                           const at::Tensor& rollouts) {
  const at::Tensor advantage = rollouts.select(1, 0);
  const at::Tensor old = rollouts.select(1, 1);
  const at::Tensor side = rollouts.select(1, 2);
  const at::Tensor log_ratio = log_probs - at::where(old.isnan(), log_probs.detach(), old);

  const at::Tensor ratio = log_ratio.detach().exp();
  const at::Tensor bounded = ratio.clamp(1 - objective.epsilon, 1 + objective.epsilon_high);
  const at::Tensor unclipped = ratio * advantage < bounded * advantage;
  const at::Tensor value = -at::where(unclipped, ratio, bounded) * advantage;

  const at::Tensor follows =
      at::where(side.isnan(), unclipped.logical_or(ratio == bounded), side == 0);
  const at::Tensor moving = -log_ratio.masked_fill(~follows, 0).exp() * advantage;
  return value + (moving - moving.detach());
}

}  // namespace twinstep::reference
