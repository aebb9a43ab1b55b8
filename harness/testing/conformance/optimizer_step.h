#pragma once

#include "harness/testing/conformance/trial.h"

namespace twinstep::testing {

/// The passes of StepKernels, against their definition in fp64.
void optimizer_step(Trial& t);

}  // namespace twinstep::testing
