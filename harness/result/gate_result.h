#pragma once

// What `gate` finds of one scenario, or of two commands.

#include "harness/io/json.h"
#include "harness/timing/sequential.h"
#include "harness/timing/time_changes.h"

namespace twinstep {

/// A figure in which head differs from base: a number, or a FLOP count's decimal string.
struct Change {
  std::string name;
  Json base;
  Json head;
};

/// How a training script ran in its timed steps.
struct ScriptFigures {
  std::string command;
  int64_t ranks = 1;
  double step_seconds = 0;
  std::optional<double> tokens_per_second;
  std::optional<double> needed_flops_per_second;
  std::optional<double> utilisation;
  int64_t peak_resident_bytes = 0;  // of the largest rank, like the next
  std::optional<int64_t> peak_gpu_bytes;
  NamedSeconds phase_seconds;  // of a step
};

struct GateResult {
  Answer answer = Answer::inconclusive;
  double max_slowdown = 0;
  std::vector<PairedSample> samples;
  TimeRatio ratio;
  std::optional<std::vector<Change>>
      changes;                         // unset if there were no results to compare, as for commands
  std::vector<ScriptFigures> scripts;  // base and head, under --judge
  std::vector<TimeChange> modules;     // those that changed most, if the scripts' times differ
};

/// How two results of one scenario differ in FLOPs, memory and closeness to the allowance.
std::vector<Change> changes_between(const Json& base, const Json& head);

Json gate_json(const GateResult& gate);
/// "1.152 [1.101, 1.205]".
std::string format_time_ratio(const GateResult& gate);
/// A table of one, or of base and head side by side.
std::string format_scripts(const std::vector<ScriptFigures>& scripts);
/// By phase and by module. Empty unless two scripts' times may differ.
std::string format_time_changes(const GateResult& gate);
/// An indented line for each change.
std::string format_changes(const std::vector<Change>& changes);

}  // namespace twinstep
