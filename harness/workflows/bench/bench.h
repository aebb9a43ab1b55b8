#pragma once

#include "harness/io/observer.h"
#include "harness/result/result.h"
#include "harness/workflows/bench/timed_script.h"
#include "harness/workflows/scenario_request.h"

namespace twinstep {

struct BenchRequest : ScenarioRequest {
  Path scenario;
  ScriptBenchRequest script;  // in its place, if that has a command
  bool ladder = true;
  bool reference = true;
  std::vector<std::string> versus;  // each: KEY=VALUE words, separated by spaces
  std::vector<std::string> peers;   // each: NAME=COMMAND
  double budget = 100;              // seconds
  int64_t rounds = 30;              // at most
  std::optional<Path> trace;        // for a Chrome trace of one step
};

/// Times the scenario beside the reference, its own variants and the peers. It judges nothing.
ScenarioResult run_bench(const BenchRequest& request, Observer& observer);

}  // namespace twinstep
