#pragma once

#include "harness/io/tensor_map.h"
#include "harness/spec/comparison.h"

namespace twinstep {

/// What an update did to one tensor, beside what it should have added.
struct WeightChange {
  std::string name;
  at::Tensor before;
  at::Tensor after;
  at::Tensor truth;  // in fp64
  at::Tensor noisy;  // at the subject's precision, and not yet added to the weights
  /// lr * decay, where PyTorch multiplies the weights by 1 - that before it adds the rest.
  double separate_decay = 0;
  double element_error = 0;  // relative, of each element's change
  double scalar_error = 0;   // relative, of what multiplies the whole change
  bool iterated = false;     // by Newton-Schulz, whose errors are few and shared by many elements
};

/// Its "direction" and its "length". They are judged apart: the length takes up every error in a
/// scalar, such as a narrowly summed norm in a trust ratio, and would hide a wrong direction.
Comparisons compare_change(const WeightChange& change);

}  // namespace twinstep
