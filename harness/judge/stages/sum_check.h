#pragma once

// The gradient's normalisation, judged apart from the model. Neither the targets' weights nor a sum
// in fp32 are blurred by 16-bit products, so this is as sharp in bf16 as in fp32.

#include "harness/spec/module_evidence.h"

namespace twinstep {

inline constexpr const char* kCommonWeight = "weight of the targets";

struct SumFindings {
  /// Each tensor against a common multiple of its sum; then the targets' weights, times that.
  Comparisons comparisons;
  double factor = 1;  // by which all targets count too much
  double doubt = 0;   // relative, of that
};

SumFindings compare_with_sum(const TensorMap& gradient, const SumEvidence& evidence);

}  // namespace twinstep
