#pragma once

// GRPO's clipped surrogate, for one target. nvcc reads this, so it has nothing of LibTorch.

#include "optimized/backend/step_math.h"

namespace twinstep::optimized {

struct Rollout {
  float advantage;
  float old_log_prob;  // NaN: the ratio is 1
};

struct RatioBounds {
  float low;
  float high;
};

struct Surrogate {
  float loss;
  float slope;  // its derivative by the target's cross-entropy
};

/// The loss of a target whose ratio is clipped. That of any other is greater.
TWINSTEP_HOST_DEVICE inline float clipped_loss(float advantage, RatioBounds bounds) {
  return -advantage * (advantage > 0 ? bounds.high : bounds.low);
}

TWINSTEP_HOST_DEVICE inline Surrogate surrogate(float cross_entropy, Rollout rollout,
                                                RatioBounds bounds) {
  const float ratio =
      std::isnan(rollout.old_log_prob) ? 1 : expf(-cross_entropy - rollout.old_log_prob);
  const float loss = -rollout.advantage * ratio;
  const float least = clipped_loss(rollout.advantage, bounds);
  // A NaN in the logits must reach the loss, but 0 times a ratio that overflows is 0.
  if (loss <= least || rollout.advantage == 0) return {least, 0};
  return {loss, -loss};
}

}  // namespace twinstep::optimized
