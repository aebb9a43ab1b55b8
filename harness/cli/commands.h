#pragma once

// Each command calls its workflow, prints the result, and returns it for the output files.

#include "harness/workflows/bench/bench.h"
#include "harness/workflows/check/check.h"
#include "harness/workflows/count/flops.h"
#include "harness/workflows/count/memory.h"
#include "harness/workflows/count/pack.h"
#include "harness/workflows/gate/gate.h"
#include "harness/workflows/report.h"
#include "harness/workflows/repro/repro.h"
#include "harness/workflows/run.h"
#include "harness/workflows/sweep/sweep.h"
#include "harness/workflows/train/train.h"
#include "harness/workflows/watch/watch.h"

namespace twinstep {

struct CommandResult {
  ExitCode exit_code = ExitCode::ok;
  Json json;                            // what --json writes
  std::vector<ScenarioResult> results;  // of a command that gives verdicts
  std::optional<int> own_code;          // of `watch`, which passes on its command's
};

CommandResult run_command(const RunRequest& request);
CommandResult check_command(const CheckRequest& request);
CommandResult watch_command(const WatchRequest& request);
CommandResult repro_command(const ReproRequest& request);
CommandResult list_bugs_command();
CommandResult sweep_command(const SweepRequest& request);
/// SIGINT and SIGTERM make it save and stop.
CommandResult train_command(const TrainRequest& request);
CommandResult bench_command(const BenchRequest& request);
CommandResult gate_command(const GateRequest& request);
CommandResult report_command(const ReportRequest& request);
CommandResult pack_command(const PackRequest& request);
CommandResult flops_command(const FlopsRequest& request);
CommandResult memory_command(const MemoryRequest& request);

/// Answers each line on stdin with a timed step. The arguments follow kServeSteps: a scenario, then
/// its KEY=VALUE.
void serve_steps(const std::vector<std::string>& arguments);

}  // namespace twinstep
