#include "optimized/optimizer/update_rule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace twinstep::optimized {
namespace {

constexpr double kDeepSpeedMinTrust = 0.01;
constexpr double kDeepSpeedMaxTrust = 10;

double ratio(int64_t a, int64_t b) { return static_cast<double>(a) / static_cast<double>(b); }

}  // namespace

double scheduled_rate(const OptimizerSpec& spec, int64_t updates, int64_t total_steps) {
  if (updates < spec.warmup_steps) return spec.lr * ratio(updates, spec.warmup_steps);
  if (spec.schedule == Schedule::constant) return spec.lr;
  const double remaining = ratio(std::max(total_steps - updates, int64_t{0}),
                                 std::max(total_steps - spec.warmup_steps, int64_t{1}));
  if (spec.schedule == Schedule::linear) return spec.lr * remaining;
  // (1 + cos(pi * (1 - remaining))) / 2, in a form that does not cancel near the end.
  return spec.lr * std::pow(std::sin(std::numbers::pi / 2 * remaining), 2);
}

UpdateRule::UpdateRule(const OptimizerSpec& spec, int64_t update, double rate,
                       double gradient_scale, double gradient_norm, TrustRatio trust)
    : ratio_(trust),
      trust_{.rate = rate,
             .exempts_all = spec.algorithm == Algorithm::adamw,
             .exempts_undecayed = spec.variant == LambVariant::apex} {
  if (spec.variant == LambVariant::deepspeed) {
    trust_.lowest = kDeepSpeedMinTrust;
    trust_.highest = kDeepSpeedMaxTrust;
  }
  if (spec.clip_norm) gradient_scale *= *spec.clip_norm / std::max(gradient_norm, *spec.clip_norm);

  double m_scale = 1 / (1 - std::pow(spec.beta1, update));
  double v_scale = 1 / (1 - std::pow(spec.beta2, update));
  const bool corrects_rate =
      spec.variant == LambVariant::colossalai || spec.variant == LambVariant::deepspeed;
  if (spec.algorithm == Algorithm::lamb && corrects_rate) {
    trust_.rate *= m_scale / std::sqrt(v_scale);
    m_scale = v_scale = 1;
  }
  coefficients_ = {.gradient_scale = static_cast<float>(gradient_scale),
                   .beta1 = static_cast<float>(spec.beta1),
                   .m_rate = static_cast<float>(1 - spec.beta1),
                   .beta2 = static_cast<float>(spec.beta2),
                   .v_rate = static_cast<float>(1 - spec.beta2),
                   .m_scale = static_cast<float>(m_scale),
                   .v_scale = static_cast<float>(v_scale),
                   .eps = static_cast<float>(spec.eps)};
}

}  // namespace twinstep::optimized
