#pragma once

#include "harness/testing/conformance/trial.h"

#include <map>

namespace twinstep::testing {

/// For each operation of Kernels and StepKernels: its cases, and its definition in fp64, which
/// autograd differentiates.
const std::map<std::string, void (*)(Trial&)>& conformance_operations();

}  // namespace twinstep::testing
