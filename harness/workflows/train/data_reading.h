#pragma once

#include "harness/input/scenario/scenario.h"
#include "optimized/checkpoint/store.h"

namespace twinstep {

/// Checkpoints carry this as `data.reading`; without it they have 0. Raise it whenever the same
/// files and keys come to give other documents.
inline constexpr int64_t kDataReading = 1;

/// Lets a run from before such a change go on with today's documents, and says so.
optimized::CheckpointStore::Waiver waive_earlier_reading(const Scenario& scenario);

}  // namespace twinstep
