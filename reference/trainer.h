#pragma once

#include "harness/spec/trainer.h"
#include "harness/spec/training_spec.h"

namespace twinstep::reference {

/// The textbook trainer: one process, one document at a time, a loop over tensors for the update.
class PlainTrainer final : public Trainer {
 public:
  /// Computes in `dtype` on `device`; master weights and moments are fp32, or fp64 with it.
  PlainTrainer(TrainingSpec spec, const Corpus& corpus, const TensorMap& first_weights,
               at::ScalarType dtype, at::Device device = at::kCPU);

  StepSummary step() override { return take_step().summary; }
  StepRecord recorded_step() override;
  TensorMap weights() override;

  /// The next step overflows, whatever its numbers.
  void overflow_next_step() { forced_overflow_ = true; }

 private:
  StepRecord take_step();
  void update(const TensorMap& gradient, double gradient_norm, double lr);

  TrainingSpec spec_;
  const Corpus& corpus_;
  at::ScalarType dtype_;
  at::Device device_;
  OptimizerState state_;  // a step replaces these tensors and never writes into them
  Progress progress_;
  bool forced_overflow_ = false;
};

}  // namespace twinstep::reference
