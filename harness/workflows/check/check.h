#pragma once

#include "harness/result/result.h"
#include "harness/workflows/check/recording.h"

namespace twinstep {

struct CheckRequest {
  Path trace;                  // a folder with trace.json; or else
  RecordingRequest recording;  // a command,
  Path out;                    // whose trace is kept here
  Demands demands;
  Path case_folder;  // for a case of its failure
};

/// Judges the steps that another trainer has recorded, or records them first.
ScenarioResult check_trainer(const CheckRequest& request, Observer& observer);

}  // namespace twinstep
