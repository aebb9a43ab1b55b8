#pragma once

// What can be read from the logits of a part of the head, and from their gradient.

#include "harness/judge/modules/part_meter.h"

namespace twinstep {

/// Where a ratio is within fp32's rounding of its bound, takes the side that the trainer took.
void settle_ties(const ObjectiveSpec& objective, TappedPart& head);

/// [targets]: the factor by which the gradient of each one's cross-entropy should count.
at::Tensor cross_entropy_weights(const ObjectiveSpec& objective, const TappedPart& head);

/// [3, targets]. Over any targets, the sum of row 0 over that of row 1 is their real weight over
/// the meant one. Row 2 counts the logits that this averages over.
at::Tensor read_target_weights(const TrainingSpec& spec, const TappedPart& head);

}  // namespace twinstep
