#include "reference/optimizers/algorithms.h"

#include <ATen/TensorOperators.h>

namespace twinstep::reference {

TensorStep sgd_step(const OptimizerSpec& spec, const StepInputs& in) {
  const auto& [momentum, dampening, nesterov] = spec.momentum;
  const at::Tensor g = in.g + in.decay * in.w;
  if (momentum == 0) return {.change = -in.lr * g};
  // The first gradient is not dampened.
  const at::Tensor m = momentum * in.slots.at("m") + (in.t == 1 ? 1 : 1 - dampening) * g;
  return {.slots = {{"m", m}}, .change = -in.lr * (nesterov ? g + momentum * m : m)};
}

}  // namespace twinstep::reference
