#pragma once

#include "harness/workflows/job.h"
#include "harness/workflows/train/train.h"

namespace twinstep {

/// The request's job. If its folder holds a run that an earlier release began, and that release
/// made other documents of the same data, the job has those, and a notice.
Job job_as_begun(const TrainRequest& request);

}  // namespace twinstep
