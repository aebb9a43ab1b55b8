#pragma once

#include "harness/spec/training_spec.h"

namespace twinstep::optimized {

/// What one rank gets, a second.
struct Rates {
  double bus_bytes = 0;   // from the host to the device
  double host_bytes = 0;  // of the host's memory, read and written
  double device_flops = 0;
};

/// In seconds.
struct UpdateWait {
  double update = 0;   // the norm, both passes and the upload
  double forward = 0;  // the blocks' linear layers on a full micro-batch
  double wait = 0;     // of the device, for that update
};

/// For an offloaded update, by arithmetic alone. Collectives are taken to cost nothing.
UpdateWait predict_update_wait(const TrainingSpec& spec,
                               const std::vector<std::vector<Parameter>>& groups,
                               const Rates& rates);

}  // namespace twinstep::optimized
