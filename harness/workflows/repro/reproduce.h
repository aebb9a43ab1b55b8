#pragma once

#include "harness/ranks/rank_pool.h"
#include "harness/result/reproduction.h"

namespace twinstep {

/// Runs a bug's scenario, broken and fixed, on `seeds` seeds from its own upwards.
Reproduction reproduce(const Scenario& scenario, int64_t seeds, RankPool& pool);

/// Whether a bug may need a second run to show. A recorded step waits for its update, and so never
/// overlaps it.
bool may_show_only_unrecorded(const Scenario& scenario);

}  // namespace twinstep
