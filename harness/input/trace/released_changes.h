#pragma once

// Releases up to 0.3.0 stored the gradient before and after a trainer's own changes, and no
// operators. This migrates their steps, from the numbers alone, so that they keep their verdicts.

#include "harness/spec/step_record.h"

namespace twinstep {

/// `edits` counts the in-place operations that led from `before` to `after`.
std::vector<GradientChange> infer_changes(const TensorMap& before, const TensorMap& after,
                                          const TensorMap& weights, int64_t edits);

/// Gives the record its `changes`.
void migrate_changes(StepRecord& record);

}  // namespace twinstep
