#pragma once

#include "harness/judge/stages/update_check.h"

namespace twinstep {

/// An update that failed, with what it was judged from.
struct WrongUpdate {
  const UpdateCheck& check;  // as it was before this update
  const StepRecord& record;
  const TensorMap& weights;
  int64_t number;  // from 1
  const Comparisons& comparisons;
};

/// A cause is named only if it explains everything: with it, every tensor would pass. Else nothing.
std::string update_hint(const WrongUpdate& wrong);

/// For a reported norm that is not that of `gradient`, within `allowed`.
std::string norm_hint(const TensorMap& gradient, double reported, double allowed);

}  // namespace twinstep
