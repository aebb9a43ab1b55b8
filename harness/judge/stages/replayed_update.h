#pragma once

#include "harness/replay/replayer.h"
#include "harness/spec/comparison.h"
#include "harness/spec/subject.h"

namespace twinstep {

/// What the record's update did to `weights`, against the changes that a replayer gives them.
Comparisons compare_replayed_update(const Subject& subject, const StepRecord& record,
                                    const TensorMap& weights, Replayer& replayer);

}  // namespace twinstep
