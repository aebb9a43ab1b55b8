#pragma once

#include "harness/result/result.h"

namespace twinstep {

struct TrainResult {
  ScenarioResult scenario;
  Path folder;                // of the checkpoints and the model
  int64_t planned_steps = 0;  // more than were taken, if it was told to stop
};

/// What was trained, or how to go on. For a run without an error.
std::string format_training(const TrainResult& result);

}  // namespace twinstep
