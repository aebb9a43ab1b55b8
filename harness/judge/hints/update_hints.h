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
  double first_rate = 0;  // of the first step that was judged
};

struct WrongSetting {
  Cause cause;
  std::string hint;
};

/// If the update is exactly that of its algorithm with another count of updates or another setting
/// than the optimizer shows. No other algorithm steps like that, so it is a fault in any optimizer.
std::optional<WrongSetting> wrong_setting(const WrongUpdate& wrong);

/// A cause is named only if it explains everything: with it, every tensor would pass. Else nothing.
std::string update_hint(const WrongUpdate& wrong);

/// For a reported norm that is not that of `gradient`, within `allowed`.
std::string norm_hint(const TensorMap& gradient, double reported, double allowed);

}  // namespace twinstep
