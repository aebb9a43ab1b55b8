#pragma once

#include "harness/judge/stages/gradient_check.h"

namespace twinstep {

/// For a record whose gradient failed these `comparisons` of `check`. A cause is named only if it
/// explains everything: with it, every tensor would pass.
void add_gradient_hint(const GradientCheck& check, const StepRecord& record,
                       const TensorMap& gradient, Comparisons& comparisons);

/// For a gradient that is known to be `factor` times the true one, within a relative `doubt`.
std::string factor_hint(const GradientCheck& check, const StepRecord& record, double factor,
                        double doubt);

}  // namespace twinstep
