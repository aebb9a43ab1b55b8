#include "reference/optimizers/optimizer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace twinstep::reference {
namespace {

double trust_ratio(LambVariant variant, double decay, const at::Tensor& w, const at::Tensor& u) {
  if (variant == LambVariant::apex && decay == 0) return 1;
  const double w_norm = l2_norm(w);
  const double u_norm = l2_norm(u);
  if (w_norm == 0 || u_norm == 0) return 1;
  const double ratio = w_norm / u_norm;
  return variant == LambVariant::deepspeed ? std::clamp(ratio, 0.01, 10.0) : ratio;
}

}  // namespace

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
  for (const std::string& slot : spec.slots()) slots[slot] = at::zeros_like(w);
  return slots;
}

TensorStep step_tensor(const OptimizerSpec& spec, const std::string& name, int64_t t, double lr,
                       const at::Tensor& w, const at::Tensor& clipped_gradient,
                       const TensorMap& slots) {
  const at::Tensor m = spec.beta1 * slots.at("m") + (1 - spec.beta1) * clipped_gradient;
  const at::Tensor v = spec.beta2 * slots.at("v") + (1 - spec.beta2) * clipped_gradient.square();
  TensorStep step{.slots = {{"m", m}, {"v", v}}};

  // The moments start at zero. Their bias is corrected in them, or in the rate.
  const double m_correction = 1 - std::pow(spec.beta1, t);
  const double v_correction = 1 - std::pow(spec.beta2, t);
  const bool lamb = spec.algorithm == Algorithm::lamb;
  at::Tensor adam;
  if (lamb && (spec.variant == LambVariant::colossalai || spec.variant == LambVariant::deepspeed)) {
    adam = m / (v.sqrt() + spec.eps);
    lr *= std::sqrt(v_correction) / m_correction;
  } else {
    adam = (m / m_correction) / ((v / v_correction).sqrt() + spec.eps);
  }

  const double decay = spec.decay_of(name);
  step.direction = adam + decay * w;
  if (lamb) step.trust = trust_ratio(spec.variant, decay, w, step.direction);
  step.change = -lr * step.trust * step.direction;
  return step;
}

}  // namespace twinstep::reference
