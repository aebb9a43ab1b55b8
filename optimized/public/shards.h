#pragma once

#include <twinstep/zero_lamb.h>

#include "optimized/zero/zero_optimizer.h"

namespace twinstep {

/// What a ZeroLamb is made of, and its Accumulator works on.
struct ZeroLamb::Shards {
  OptimizerSpec spec;
  std::vector<at::Tensor> parameters;  // in the order of the buckets
  std::unique_ptr<optimized::Backend> backend;
  std::unique_ptr<optimized::Group> group;
  std::unique_ptr<optimized::Partition> partition;
  std::unique_ptr<optimized::ZeroOptimizer> optimizer;
  int64_t updates = 0;
  std::optional<double> summed_targets;  // set while a gradient waits for its step
};

}  // namespace twinstep
