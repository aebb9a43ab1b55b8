#pragma once

// What `gate` finds of one scenario, or of two commands.

#include "harness/io/json.h"
#include "harness/timing/sequential.h"

namespace twinstep {

/// A figure in which head differs from base: a number, or a FLOP count's decimal string.
struct Change {
  std::string name;
  Json base;
  Json head;
};

/// How one of two training scripts ran in its timed steps.
struct ScriptFigures {
  std::string command;
  int64_t ranks = 1;
  double step_seconds = 0;
  std::optional<double> tokens_per_second;
  std::optional<double> needed_flops_per_second;
  std::optional<double> utilisation;
  int64_t peak_resident_bytes = 0;  // of the largest rank, like the next
  std::optional<int64_t> peak_gpu_bytes;
};

struct GateResult {
  Answer answer = Answer::inconclusive;
  double max_slowdown = 0;
  std::vector<PairedSample> samples;
  TimeRatio ratio;
  std::optional<std::vector<Change>>
      changes;                         // unset if there were no results to compare, as for commands
  std::vector<ScriptFigures> scripts;  // base and head, under --judge
};

/// How two results of one scenario differ in FLOPs, memory and closeness to the allowance.
std::vector<Change> changes_between(const Json& base, const Json& head);

Json gate_json(const GateResult& gate);
/// "1.152 [1.101, 1.205]".
std::string format_time_ratio(const GateResult& gate);
/// A table of the two, side by side.
std::string format_scripts(const std::vector<ScriptFigures>& scripts);
/// An indented line for each change.
std::string format_changes(const std::vector<Change>& changes);

}  // namespace twinstep
