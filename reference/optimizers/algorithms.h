#pragma once

// One function for each family of optimizers. `step_tensor` chooses among them.

#include "reference/optimizers/optimizer.h"

namespace twinstep::reference {

/// What one update of one tensor starts from.
struct StepInputs {
  int64_t t;  // the update's number, from 1
  double lr;
  double decay;
  at::Tensor w;
  at::Tensor g;
  const TensorMap& slots;
};

/// Adam, AdamW and LAMB.
TensorStep adam_step(const OptimizerSpec& spec, const StepInputs& in);
TensorStep sgd_step(const OptimizerSpec& spec, const StepInputs& in);
TensorStep muon_step(const OptimizerSpec& spec, const StepInputs& in);
TensorStep adafactor_step(const OptimizerSpec& spec, const StepInputs& in);

}  // namespace twinstep::reference
