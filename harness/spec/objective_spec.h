#pragma once

#include "harness/io/enum_names.h"

#include <cstdint>

namespace twinstep {

enum class Weighting : uint8_t {
  token,     // the mean over all targets
  sequence,  // the mean, over the documents that have a target, of each one's mean
};
constexpr auto names_of(Weighting) { return names("token", "sequence"); }

enum class Loss : uint8_t { cross_entropy, policy_gradient };
constexpr auto names_of(Loss) { return names("cross_entropy", "policy_gradient"); }

/// What is minimized. With p = softmax(logits), the cross-entropy of one target is
///   -(1 - smoothing) log p[target] - smoothing mean(log p) + z_loss logsumexp(logits)^2
/// With its document's advantage A and the ratio r = p[target] / old p, its policy gradient's is
///   -min(r A, clamp(r, 1 - epsilon, 1 + epsilon_high) A)
struct ObjectiveSpec {
  Weighting weighting = Weighting::token;
  double label_smoothing = 0;
  double z_loss = 0;
  Loss loss = Loss::cross_entropy;
  double epsilon = 0.2;
  double epsilon_high = 0.2;

  bool takes_rollouts() const { return loss == Loss::policy_gradient; }
};

}  // namespace twinstep
