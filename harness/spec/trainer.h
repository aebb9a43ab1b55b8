#pragma once

#include "harness/spec/model_spec.h"
#include "harness/spec/step_record.h"

#include <functional>

namespace twinstep {

/// Gives a parameter's first value in fp32. One at a time, so that no rank needs them all at once.
using WeightSource = std::function<at::Tensor(const Parameter&)>;

inline TensorMap all_weights(const ModelSpec& model, const WeightSource& source) {
  TensorMap weights;
  for (const Parameter& parameter : parameters_of(model)) {
    weights[parameter.name] = source(parameter);
  }
  return weights;
}

/// A trainer as the harness drives it, one optimizer step at a time.
class Trainer {
 public:
  virtual ~Trainer() = default;

  /// Takes a step and records nothing. This is what is timed.
  virtual StepSummary step() = 0;
  /// Takes the same step and keeps the evidence.
  virtual StepRecord recorded_step() = 0;
  /// A copy of the master weights.
  virtual TensorMap weights() = 0;
};

}  // namespace twinstep
