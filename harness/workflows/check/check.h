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

/// The flags that make those demands.
std::vector<std::string> demand_words(const Demands& demands);

/// Judges the steps that another trainer has recorded, or records them first.
ScenarioResult check_trainer(const CheckRequest& request, Observer& observer);

}  // namespace twinstep
