#pragma once

#include "harness/io/observer.h"
#include "harness/result/sweep_result.h"
#include "harness/workflows/scenario_request.h"

namespace twinstep {

struct SweepRequest : ScenarioRequest {
  int64_t seed = 1;
  int64_t count = 100;
  std::string fault;  // if set, the sweep stops at the first scenario that shows it
  Path out = ".";     // for the shrunk scenarios
};

/// Judges random scenarios, and shrinks and saves each that fails.
SweepResult run_sweep(const SweepRequest& request, Observer& observer);

}  // namespace twinstep
