#include "reference/trainer.h"

#include "reference/gradient.h"
#include "reference/optimizers/optimizer.h"
#include "reference/progress.h"

#include <ATen/TensorOperators.h>

#include <cmath>

namespace twinstep::reference {

PlainTrainer::PlainTrainer(TrainingSpec spec, const Corpus& corpus, const TensorMap& first_weights,
                           at::ScalarType dtype, at::Device device)
    : spec_(std::move(spec)),
      corpus_(corpus),
      dtype_(dtype),
      device_(device),
      progress_(first_progress(spec_)) {
  for (const auto& [name, weight] : first_weights) {
    state_.weights[name] = weight.to(device, at::promoteTypes(dtype, at::kFloat));
    state_.set_slots_of(name, first_slots(spec_.optimizer, state_.weights[name]));
  }
}

StepRecord PlainTrainer::take_step() {
  StepRecord record;
  StepSummary& summary = record.summary;
  summary.step = progress_.steps + 1;
  summary.lr = learning_rate(spec_.optimizer, progress_.updates, spec_.steps);
  record.documents = documents_of_step(spec_, corpus_, summary.step);

  const LossAndGradient found =
      loss_and_gradient(spec_.model, state_.weights, record.documents, spec_.objective,
                        {.dtype = dtype_, .device = device_}, progress_.loss_scale);
  const double gradient_norm = global_norm(found.gradient);
  const bool overflow = std::exchange(forced_overflow_, false) ||
                        (dtype_ == at::kHalf && !std::isfinite(gradient_norm));

  if (found.loss_terms.numel() == 0) {
    summary.outcome = Outcome::no_targets;
  } else if (overflow) {
    summary.outcome = Outcome::overflow;
    summary.loss = found.loss;
  } else {
    summary.outcome = Outcome::updated;
    summary.loss = found.loss;
    summary.grad_norm = gradient_norm;
    record.gradient = found.gradient;
    update(found.gradient, gradient_norm, summary.lr);
  }
  progress_ = advance(progress_, spec_, record.documents, found.needed_flops, *summary.outcome);
  summary.progress = progress_;
  return record;
}

void PlainTrainer::update(const TensorMap& gradient, double gradient_norm, double lr) {
  const double clip = clip_factor(spec_.optimizer, gradient_norm);
  for (auto& [name, weight] : state_.weights) {
    const TensorStep step = step_tensor(spec_.optimizer, name, progress_.updates + 1, lr, weight,
                                        gradient.at(name) * clip, state_.slots_of(name));
    weight = weight + step.change;
    state_.set_slots_of(name, step.slots);
  }
}

StepRecord PlainTrainer::recorded_step() {
  const OptimizerState before = state_;
  StepRecord record = take_step();
  record.before = before;
  record.after = state_;
  record.working_weights = {copy_as(state_.weights, dtype_)};
  return record;
}

TensorMap PlainTrainer::weights() {
  TensorMap copies;
  for (const auto& [name, weight] : state_.weights) copies[name] = weight.cpu().clone();
  return copies;
}

}  // namespace twinstep::reference
