#include "reference/optimizers/optimizer.h"

#include "reference/optimizers/algorithms.h"

#include <ATen/ops/linalg_vector_norm.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace twinstep::reference {

double l2_norm(const at::Tensor& tensor) {
  return at::linalg_vector_norm(tensor, 2, {}, /*keepdim=*/false, at::kDouble).item<double>();
}

double global_norm(const TensorMap& tensors) {
  double sum_of_squares = 0;
  for (const auto& [name, tensor] : tensors) sum_of_squares += std::pow(l2_norm(tensor), 2);
  return std::sqrt(sum_of_squares);
}

double clip_factor(const OptimizerSpec& spec, double gradient_norm) {
  return spec.clip_norm && gradient_norm > *spec.clip_norm ? *spec.clip_norm / gradient_norm : 1;
}

double learning_rate(const OptimizerSpec& spec, int64_t updates, int64_t total_steps) {
  const auto done = static_cast<double>(updates);
  const auto warmup = static_cast<double>(spec.warmup_steps);
  if (done < warmup) return spec.lr * done / warmup;
  const double progress =
      (done - warmup) / std::max(1.0, static_cast<double>(total_steps) - warmup);
  if (spec.schedule == Schedule::linear) return spec.lr * std::max(0.0, 1 - progress);
  if (spec.schedule == Schedule::cosine) {
    return spec.lr * (1 + std::cos(std::numbers::pi * progress)) / 2;
  }
  return spec.lr;
}

TensorMap first_slots(const OptimizerSpec& spec, const at::Tensor& w) {
  TensorMap slots;
  for (const std::string& slot : spec.slots(w.dim()))
    slots[slot] = w.new_zeros(slot_shape(slot, w.sizes().vec()));
  return slots;
}

TensorStep step_tensor(const OptimizerSpec& spec, const std::string& name, int64_t t, double lr,
                       const at::Tensor& w, const at::Tensor& clipped_gradient,
                       const TensorMap& slots) {
  const StepInputs in{t, lr, spec.decay_of(name), w, clipped_gradient, slots};
  if (spec.algorithm == Algorithm::sgd) return sgd_step(spec, in);
  if (spec.algorithm == Algorithm::muon) return muon_step(spec, in);
  return spec.algorithm == Algorithm::adafactor ? adafactor_step(spec, in) : adam_step(spec, in);
}

}  // namespace twinstep::reference
