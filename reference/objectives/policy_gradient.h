#pragma once

#include "harness/spec/objective_spec.h"

#include <ATen/core/Tensor.h>

namespace twinstep::reference {

/// The targets' log_probs [n] and Targets::rollouts -> GRPO's clipped surrogate of each. A side of
/// the bound that is given decides the gradient only, never the value.
at::Tensor policy_gradient(const ObjectiveSpec& objective, const at::Tensor& log_probs,
                           const at::Tensor& rollouts);

}  // namespace twinstep::reference
