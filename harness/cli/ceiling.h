#pragma once

#include "harness/contract/training_spec.h"

namespace twinstep {

/// The FLOP/s of the best large matrix product at this precision through any library in the build,
/// on this process's threads or on one GPU. Measured once for each set of arguments.
double matmul_ceiling(Device device, Precision precision);

/// That for everything that the ranks of a run compute on.
double ceiling_of_run(const TrainingSpec& training);

}  // namespace twinstep
