#pragma once

#include "harness/workflows/job.h"

namespace twinstep {

/// Whether any of the job's steps has a target. If none has, no gradient is taken and no weight
/// moves, so there is nothing to judge or to learn.
bool has_targets(const Job& job);

/// Throws an InputError that names the cause, unless it has.
void require_targets(const Job& job);

}  // namespace twinstep
