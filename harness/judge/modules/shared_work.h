#pragma once

// Modules may share their work in another way than the plain ones, as when a scale moves from one
// to the next. The size of an error cannot tell that from a fault. What can is that a second module
// undoes the first one's difference (docs/how-it-works.md).

#include "harness/spec/module_evidence.h"

#include <set>

namespace twinstep {

/// Removes the failures within each module in which one difference is shown to undo another, and
/// returns the names of those modules.
std::set<std::string> remove_shared_work(std::vector<ModuleMeasure>& measures);

}  // namespace twinstep
