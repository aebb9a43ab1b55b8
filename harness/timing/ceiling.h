#pragma once

// What the machine can do at best, on this process's threads or on its GPUs.

#include "harness/spec/training_spec.h"

namespace twinstep {

/// The FLOP/s of the best large matrix product at the run's precision through any library in the
/// build, for everything that its ranks compute on. It is measured once; `again` measures once more
/// and keeps the best.
double ceiling_of_run(const TrainingSpec& training, bool again = false);

/// The bytes/s, read and written, of the best streaming loop over buffers that fit no cache.
double memory_ceiling(Device device);

}  // namespace twinstep
