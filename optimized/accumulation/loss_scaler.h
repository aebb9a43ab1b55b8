#pragma once

#include "harness/spec/step_record.h"
#include "harness/spec/training_spec.h"

#include <bit>

namespace twinstep::optimized {

/// Dynamic loss scaling, which keeps fp16 gradients from rounding to zero. Its state lives in
/// Progress. In the other precisions it does nothing.
class LossScaler {
 public:
  explicit LossScaler(const TrainingSpec& spec)
      : enabled_(spec.precision == Precision::fp16), spec_(spec.loss_scale) {}

  double first_scale() const { return enabled_ ? spec_.initial : 1; }

  /// What the summed loss is multiplied by for backward. The scale is meant for the mean loss, so
  /// it is divided by the denominator, rounded up to a power of two so that nothing is rounded.
  double backward_factor(const Progress& progress, int64_t denominator) const {
    if (!enabled_) return 1;
    return progress.loss_scale / static_cast<double>(std::bit_ceil<uint64_t>(denominator));
  }

  bool overflowed(double gradient_norm) const { return enabled_ && !std::isfinite(gradient_norm); }

  void advance(Progress& progress, Outcome outcome) const {
    if (!enabled_ || outcome == Outcome::no_targets) return;
    const bool overflow = outcome == Outcome::overflow;
    if (!overflow && ++progress.steps_at_scale < spec_.growth_interval) return;
    progress.loss_scale *= overflow ? 0.5 : 2;
    progress.steps_at_scale = 0;
  }

 private:
  bool enabled_;
  LossScaleSpec spec_;
};

}  // namespace twinstep::optimized
