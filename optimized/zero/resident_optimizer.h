#pragma once

#include "optimized/zero/zero_optimizer.h"

namespace twinstep::optimized {

/// The optimizer for this partition. Where the state is on a GPU, its step is five launches over
/// all tensors at once, and the host waits only for the gradient's norm.
std::unique_ptr<ZeroOptimizer> make_optimizer(const Partition& partition, const OptimizerSpec& spec,
                                              const StateSource& source);

}  // namespace twinstep::optimized
