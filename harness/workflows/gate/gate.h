#pragma once

#include "harness/workflows/check/recording.h"
#include "harness/workflows/gate/paired_sampling.h"
#include "harness/workflows/run.h"

namespace twinstep {

/// Exactly one of the three bases is set.
struct GateRequest : RunRequest {
  std::optional<std::string> base;  // a revision
  std::optional<Path> base_program;
  std::optional<std::string> base_command;
  std::optional<std::string> head_command;  // with base_command
  GateRules rules;

  bool judge = false;                 // the two commands are training scripts
  RecordingRequest recording;         // of those, without the commands
  std::optional<double> peak_tflops;  // of one rank
};

struct GateOutcome {
  std::vector<ScenarioResult> scenarios;
  Json base;  // what head was compared with: a revision, a program or a command
};

/// Judges the scenarios on head, and times them against base. Two commands are only timed,
/// unless `judge` is set.
GateOutcome run_gate(const GateRequest& request, Observer& observer);

}  // namespace twinstep
