#pragma once

// Judges each module from its own inputs (docs/how-it-works.md).

#include "harness/spec/module_evidence.h"

namespace twinstep {

/// The whole, its scale and each token, whichever tells most. A forward pass has the stage `loss`.
Comparison compare_module(const ModuleMeasure& measure);

/// Of the measures of one module and direction, by one method, the one that is furthest off. It
/// takes the place of the first. The forward passes come before the backward ones.
std::vector<ModuleMeasure> worst_of_each_module(const std::vector<ModuleMeasure>& measures);

/// Without a look at single tokens, or at the scale.
Comparison compare_as_a_whole(const ModuleMeasure& measure);

/// Where it is wrong, if its tokens are a sample, whose order and number say nothing of the batch.
std::string describe_sampled_tokens(const ModuleMeasure& measure);

}  // namespace twinstep
