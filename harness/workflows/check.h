#pragma once

#include "harness/io/observer.h"
#include "harness/result/result.h"

namespace twinstep {

struct CheckRequest {
  Path trace;  // a folder with trace.json
};

/// Judges the steps that another trainer has recorded.
ScenarioResult check_trace(const CheckRequest& request, Observer& observer);

}  // namespace twinstep
