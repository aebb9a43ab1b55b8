#include "reference/optimizers/algorithms.h"

#include <ATen/TensorOperators.h>

#include <algorithm>
#include <cmath>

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

TensorStep adam_step(const OptimizerSpec& spec, const StepInputs& in) {
  const bool l2 = spec.algorithm == Algorithm::adam;
  const at::Tensor g = l2 ? in.g + in.decay * in.w : in.g;
  const at::Tensor m = spec.beta1 * in.slots.at("m") + (1 - spec.beta1) * g;
  const at::Tensor v = spec.beta2 * in.slots.at("v") + (1 - spec.beta2) * g.square();
  TensorStep step{.slots = {{"m", m}, {"v", v}}};

  // The moments start at zero. Their bias is corrected in them, or in the rate.
  const double m_correction = 1 - std::pow(spec.beta1, in.t);
  const double v_correction = 1 - std::pow(spec.beta2, in.t);
  const bool lamb = spec.algorithm == Algorithm::lamb;
  double lr = in.lr;
  at::Tensor adam;
  if (lamb && (spec.variant == LambVariant::colossalai || spec.variant == LambVariant::deepspeed)) {
    adam = m / (v.sqrt() + spec.eps);
    lr *= std::sqrt(v_correction) / m_correction;
  } else {
    adam = (m / m_correction) / ((v / v_correction).sqrt() + spec.eps);
  }

  step.direction = l2 ? adam : adam + in.decay * in.w;
  if (lamb) step.trust = trust_ratio(spec.variant, in.decay, in.w, step.direction);
  step.change = -lr * step.trust * step.direction;
  return step;
}

}  // namespace twinstep::reference
