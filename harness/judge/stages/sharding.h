#pragma once

// What only a trainer on several ranks can get wrong.

#include "harness/spec/step_record.h"

namespace twinstep {

/// The copies that ranks hold of one tensor, against each other. The stages that have any are
/// `start`, `gradient` (it was not reduced), `grad_norm` (it was, and each rank then scaled it in
/// its own way) and `state`.
Comparisons compare_replicas(const StepRecord& record, Stage stage, Precision precision);

/// A failure if the trainer's own code multiplied each rank's shard of the gradient by another
/// factor.
std::optional<Comparison> find_clipping_by_shard(const StepRecord& record, bool clips);

/// How the layout explains a wrong `norm` of the record's gradient; empty if it does not.
std::string sharded_norm_hint(const StepRecord& record, double norm, double allowed);

}  // namespace twinstep
