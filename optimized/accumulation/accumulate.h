#pragma once

#include "optimized/zero/gradient_reducer.h"

namespace twinstep::optimized {

/// Adds the gradient of micro-batch `index` to the reducer. Returns its loss as an fp64 scalar on
/// the device, or an undefined tensor for none.
using ForwardBackward = std::function<at::Tensor(size_t index)>;

/// Sums a step's gradient over `count` micro-batches, at least one, and over the ranks. Returns the
/// sum of this rank's losses.
double accumulate(GradientReducer& gradients, size_t count, const ForwardBackward& run);

}  // namespace twinstep::optimized
