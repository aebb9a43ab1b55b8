#pragma once

#include "harness/workflows/job.h"

namespace twinstep {

/// How full the packer makes the micro-batches of the job's first steps, on all ranks.
PackFill pack_fill(const Job& job);

}  // namespace twinstep
