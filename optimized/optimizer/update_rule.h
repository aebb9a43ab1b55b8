#pragma once

#include "harness/spec/training_spec.h"
#include "optimized/backend/step_kernels.h"

namespace twinstep::optimized {

/// The learning rate after `updates` updates: linear warm-up from zero, then the schedule's decay.
double scheduled_rate(const OptimizerSpec& spec, int64_t updates, int64_t total_steps);

/// The scalars of one update: all in which AdamW and the LAMB variants differ.
class UpdateRule {
 public:
  using TrustRatio = double (*)(const SquaredNorms&);

  /// `update` counts from 1. The summed gradient times `gradient_scale` is the step's gradient,
  /// and `gradient_norm` is that one's norm.
  UpdateRule(const OptimizerSpec& spec, int64_t update, double rate, double gradient_scale,
             double gradient_norm, TrustRatio trust = trust_ratio);

  const StepCoefficients& coefficients() const { return coefficients_; }

  /// The rate times the trust ratio of a whole tensor.
  float step_size(const SquaredNorms& norms, float decay) const {
    return trust_.step_size(ratio_(norms), decay);
  }
  /// The same for a kernel to work out, unless the ratio is not `trust_ratio`.
  std::optional<TrustRule> trust_rule() const {
    return ratio_ == trust_ratio ? std::optional(trust_) : std::nullopt;
  }

 private:
  TrustRatio ratio_;
  TrustRule trust_;
  StepCoefficients coefficients_{};
};

}  // namespace twinstep::optimized
