#pragma once

// The commands, as main.cpp calls them once it has parsed the command line. Each prints its report,
// and returns what --json writes.

#include "harness/input/data/data_spec.h"
#include "harness/workflows/gate/paired_sampling.h"
#include "harness/result/result_json.h"

namespace twinstep {

class Ranks;

struct CommandResult {
  ExitCode exit_code = ExitCode::ok;
  Json json;
  std::vector<ScenarioResult> results;  // of a command that gives verdicts
};

inline CommandResult verdicts(std::vector<ScenarioResult> results) {
  return {exit_code_of(results), result_json(results), std::move(results)};
}

/// What the commands that read a scenario share.
struct ScenarioOptions {
  std::vector<std::string> overrides;  // KEY=VALUE
  Ranks* launched = nullptr;           // the ranks that a launcher started, if one did
};

struct RunOptions : ScenarioOptions {
  std::vector<Path> paths;  // empty: the built-in quick set
  double min_time = 1.5;    // seconds to go on timing each scenario
};
CommandResult run_command(const RunOptions& options);

CommandResult check_command(const Path& path);

CommandResult pack_command(const DataSpec& data);

struct FlopsOptions {
  Path config;
  std::optional<int64_t> length;
  std::optional<int64_t> batch;
  DataSpec data;
  std::optional<double> step_time;    // seconds
  std::optional<double> peak_tflops;  // of one device
  int64_t devices = 1;
};
CommandResult flops_command(const FlopsOptions& options);

struct TrainOptions : ScenarioOptions {
  Path scenario;
  Path out;
  std::optional<double> peak_tflops;  // of one device
};
CommandResult train_command(const TrainOptions& options);

struct BenchOptions : ScenarioOptions {
  Path scenario;
  bool ladder = true;
  bool reference = true;
  std::vector<std::string> versus;  // each: KEY=VALUE words, separated by spaces
  std::vector<std::string> peers;   // each: NAME=COMMAND
  double budget = 100;              // seconds
  int64_t rounds = 30;              // at most
  std::optional<Path> trace;
};
CommandResult bench_command(const BenchOptions& options);

struct MemoryOptions : ScenarioOptions {
  Path scenario;
  int64_t micro_batches = 1;  // per rank and step
};
CommandResult memory_command(const MemoryOptions& options);

struct ReproOptions : ScenarioOptions {
  std::vector<std::string> names;  // of bugs, or paths of their scenarios
  bool all = false;
  bool list = false;
  int64_t seeds = 1;  // from the scenario's own upwards
};
CommandResult repro_command(const ReproOptions& options);

struct SweepOptions : ScenarioOptions {
  int64_t seed = 1;
  int64_t count = 100;
  std::string fault;
  Path out = ".";  // for the shrunk scenarios
};
CommandResult sweep_command(const SweepOptions& options);

/// Exactly one of the three bases is set.
struct GateOptions : RunOptions {
  std::optional<std::string> base;  // a revision
  std::optional<Path> base_program;
  std::optional<std::string> base_command;
  std::optional<std::string> head_command;
  GateRules rules;

  /// The words of a gate with these rules.
  std::vector<std::string> repeat_words(std::vector<std::string> words) const;
};
CommandResult gate_command(const GateOptions& options);
/// The other end of a gate's `timed_step`. The arguments: a scenario, then its KEY=VALUE.
void serve_steps(const std::vector<std::string>& arguments);

struct ReportOptions {
  std::vector<Path> results;
  Path out;
  std::optional<Path> figures;
  std::string format = "png";
};
CommandResult report_command(const ReportOptions& options);

/// The command line that runs this program with these words, quoted for a shell.
std::string command_line(const std::vector<std::string>& words,
                         const std::vector<std::string>& overrides = {});

}  // namespace twinstep
