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

struct GateResult {
  Answer answer = Answer::inconclusive;
  double max_slowdown = 0;
  std::vector<PairedSample> samples;
  TimeRatio ratio;
  std::optional<std::vector<Change>>
      changes;  // unset if there were no results to compare, as for commands
};

/// How two results of one scenario differ in FLOPs, memory and closeness to the allowance.
std::vector<Change> changes_between(const Json& base, const Json& head);

Json gate_json(const GateResult& gate);
/// "1.152 [1.101, 1.205]".
std::string format_time_ratio(const GateResult& gate);
/// An indented line for each change.
std::string format_changes(const std::vector<Change>& changes);

}  // namespace twinstep
