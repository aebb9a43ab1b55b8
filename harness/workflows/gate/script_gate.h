#pragma once

#include "harness/workflows/gate/gate.h"

namespace twinstep {

/// Judges the head command by the base command, and then times their training steps.
ScenarioResult gate_scripts(const GateRequest& request, Observer& observer);

}  // namespace twinstep
