#pragma once

// Clipping by PyTorch's functions, or by a threshold that was declared.

#include "harness/spec/step_record.h"

namespace twinstep {

inline constexpr double kClipEpsilon = 1e-6;  // that clipping code adds to the norm

/// A norm that the trainer handed to its first clipping must be that of the clipped tensors, or of
/// all, and of order 2, 1 or infinity.
Comparisons compare_given_norms(const StepRecord& record);

/// The record's gradient after its clippings, in fp64, and how far off that may be, relatively.
struct Clipped {
  TensorMap gradient;
  double doubt = 0;
};
Clipped replay_clippings(const StepRecord& record);

/// The optimizer's input against that: the tensor that is furthest off.
Comparison compare_clipped(const TensorMap& applied, const Clipped& expected);

}  // namespace twinstep
