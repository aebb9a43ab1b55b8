#pragma once

#include "harness/io/observer.h"
#include "harness/result/reproduction.h"
#include "harness/workflows/scenario_request.h"

namespace twinstep {

struct ReproRequest : ScenarioRequest {
  std::vector<std::string> names;  // of bugs, or paths of their scenarios
  bool all = false;                // the whole catalogue instead
  bool scripts = true;             // with its PyTorch scripts
  int64_t seeds = 1;               // from the scenario's own upwards
};

/// Runs each bug's scenario on the fixed trainer and on the broken one.
std::vector<Reproduction> reproduce_bugs(const ReproRequest& request, Observer& observer);

}  // namespace twinstep
