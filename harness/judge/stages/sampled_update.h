#pragma once

// What `grad_norm` and `update` need where a record's tensors are only some of the elements.

#include "harness/spec/step_record.h"

namespace twinstep {

/// Code that clips by itself may report the norm that it found before, so either norm will do.
Comparison compare_sampled_norm(const Sample& sample, const TensorMap& elements, double reported);

/// Gives each tensor's comparisons the size that they would have on all of its elements.
void weigh_as_whole(const Sample& sample, const TensorMap& elements, Comparisons& comparisons);

}  // namespace twinstep
