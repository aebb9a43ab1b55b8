#pragma once

#include "harness/io/enum_names.h"

#include <cstdint>

namespace twinstep {

enum class Weighting : uint8_t {
  token,     // the mean over all targets
  sequence,  // the mean, over the documents that have a target, of each one's mean
};
constexpr auto names_of(Weighting) { return names("token", "sequence"); }

/// What is minimized. With p = softmax(logits), the loss of one target is
///   -(1 - label_smoothing) log p[target] - label_smoothing mean(log p) + z_loss
///   logsumexp(logits)^2
struct ObjectiveSpec {
  Weighting weighting = Weighting::token;
  double label_smoothing = 0;
  double z_loss = 0;
};

}  // namespace twinstep
