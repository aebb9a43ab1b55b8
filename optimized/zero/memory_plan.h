#pragma once

#include "harness/spec/training_spec.h"

namespace twinstep::optimized {

/// Bytes that move in a step: some once, some in every micro-batch.
struct Traffic {
  double per_step = 0;
  double per_micro_batch = 0;
};

/// What each rank holds and moves, in bytes. As doubles they cannot overflow.
struct MemoryPlan {
  // Between micro-batches.
  double working_weights = 0;  // on the device
  double device_gradients = 0;
  double host_gradients = 0;
  double optimizer_state = 0;  // master weights and moments; on the host with offload
  double device_state = 0;     // the sums of the above by place
  double host_state = 0;
  double staging = 0;  // pinned, on the host

  // On the device during a full micro-batch.
  double activations = 0;
  double buckets_in_flight = 0;  // gathered weights, and gradients not yet reduced

  Traffic to_host;
  Traffic to_device;
  Traffic to_peers;  // sent by ring collectives
};

/// By arithmetic alone: it allocates nothing, for any model and number of ranks.
MemoryPlan plan_memory(const TrainingSpec& spec);
/// For any model that has these `parameter_groups`. It leaves `activations` at zero.
MemoryPlan plan_state(const TrainingSpec& spec, const std::vector<std::vector<Parameter>>& groups);

}  // namespace twinstep::optimized
