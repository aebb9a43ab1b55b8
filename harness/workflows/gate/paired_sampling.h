#pragma once

#include "harness/io/observer.h"
#include "harness/result/result.h"
#include "harness/timing/timed_command.h"

#include <functional>

namespace twinstep {

/// Makes the answer "inconclusive". Neither base nor head has failed.
struct Undecided : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// One comparison of head with base.
struct PairedTiming {
  std::function<std::unique_ptr<TimedCommand>()> start_base;
  std::function<std::unique_ptr<TimedCommand>()> start_head;
  /// Whether every sample starts base and head anew. A process's memory layout biases all of its
  /// times alike, so samples from the same two processes would not be independent.
  bool fresh_processes = false;
  /// A sample measures pairs until their times add up to this, or to what the start took.
  double sample_seconds = 0;
  /// In place of all the above: the turns of one sample, given the seconds that are left.
  std::function<std::vector<PairedSample>(double)> take_turns;
  ScenarioResult* result = nullptr;
};

struct GateRules {
  double max_slowdown = 0.05;
  double budget = 300;  // seconds, for all comparisons together
  bool strict = false;  // an inconclusive answer fails
};

/// Samples the timings in turn, until each is settled or the budget is spent, and gives each result
/// its answer.
void sample_until_decided(const std::vector<PairedTiming>& timings, const GateRules& rules,
                          Observer& observer);

/// Answers "inconclusive", for this reason.
void leave_undecided(ScenarioResult& result, const GateRules& rules, const std::string& why);

}  // namespace twinstep
