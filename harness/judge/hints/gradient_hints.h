#pragma once

#include "harness/spec/step_record.h"
#include "harness/spec/comparison.h"
#include "harness/spec/subject.h"

namespace twinstep {

/// A gradient that failed, with what it was judged from.
struct WrongGradient {
  const Subject& subject;
  const StepRecord& record;
  const TensorMap& weights;
  const std::vector<Document>& documents;
  const TensorMap& truth;
  const Comparisons& comparisons;  // for their allowances
  double loss_scale;
  double scale;        // the multiple of the truth that is nearest to it,
  double scale_doubt;  // and how far rounding may have moved that, relatively
};

/// A cause is named only if it explains everything: with it, every tensor would pass. Else nothing.
std::string gradient_hint(const WrongGradient& wrong);

}  // namespace twinstep
