#pragma once

// Judges each module from its own inputs (docs/modules.md).

#include "harness/spec/module_evidence.h"

namespace twinstep {

/// The whole, its scale and each token, whichever tells most. A forward pass has the stage `loss`.
Comparison compare_module(const ModuleMeasure& measure);

/// Of the measures of one module and direction, by one method, the one that is furthest off. It
/// takes the place of the first. The forward passes come before the backward ones.
std::vector<ModuleMeasure> worst_of_each_module(const std::vector<ModuleMeasure>& measures);

}  // namespace twinstep
