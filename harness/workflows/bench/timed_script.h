#pragma once

#include "harness/result/result.h"
#include "harness/workflows/check/recording.h"

namespace twinstep {

struct ScriptBenchRequest {
  RecordingRequest recording;         // of which the command, the steps and the protection count
  std::optional<double> peak_tflops;  // of one rank
};

/// Times a user's script for at most `budget` seconds of steps. Then it runs the script again, and
/// counts the same steps.
ScenarioResult bench_script(const ScriptBenchRequest& request, double budget, Observer& observer);

}  // namespace twinstep
