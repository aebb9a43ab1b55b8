#pragma once

#include "harness/io/observer.h"
#include "harness/result/result.h"

namespace twinstep {

/// The folder of a trace that holds the resumed run's.
inline constexpr const char* kResumedTrace = "resumed";

/// Judges the steps in a trace's folder by whatever its header names. `demands` add to its own.
ScenarioResult check_trace(const Path& folder, Demands demands, Observer& observer);

}  // namespace twinstep
