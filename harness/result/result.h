#pragma once

// One record feeds every reporter: the terminal, the JSON file and the forms for CI.

#include "harness/input/data/data_spec.h"
#include "harness/result/benchmark.h"
#include "harness/result/gate_result.h"
#include "harness/result/script_bench_result.h"
#include "harness/spec/comparison.h"
#include "harness/spec/step_record_json.h"

#include <functional>

namespace twinstep {

enum class ExitCode : uint8_t {
  ok = 0,
  disagreement = 1,
  bad_input = 2,
  too_slow = 3,
  unfinished = 4,
  incomplete = 5
};

/// The one that counts where both apply: 2, then 1, 4, 5, 3, 0.
ExitCode more_serious(ExitCode a, ExitCode b);

struct StepResult {
  StepSummary summary;
  Comparisons comparisons;
};

struct Divergence {
  int64_t step = 0;
  Comparison comparison;
};

struct Speed {
  std::vector<TimedPair> samples;
  std::optional<Speedup> speedup;
  double tokens_per_second = 0;
  double needed_flops_per_second = 0;
  std::optional<double> executed_flops_per_second;
  std::optional<double> ceiling_flops_per_second;
  int reference_threads = 0;
  TimeShares phases;  // of one step
};

/// The rows that hold tokens, and those that hold padding, in each micro-batch.
struct PackFill {
  int64_t capacity = 0;
  std::vector<int64_t> tokens;
  std::vector<int64_t> padding;
};

/// What one rank holds between micro-batches, and its process's peak.
struct RankMemory {
  int64_t device_state_bytes = 0;
  int64_t host_state_bytes = 0;
  int64_t peak_resident_bytes = 0;
  std::optional<int64_t> peak_gpu_bytes;
};

/// How the optimized trainer really ran.
struct Execution {
  std::string device;
  std::string matmul;
  std::string transport;       // of the collectives
  std::string offload_copies;  // "host to host", "device to host", or empty without offload
  int threads_per_rank = 0;
  std::vector<RankMemory> ranks;
};

struct ScenarioResult {
  std::string name;
  std::string setup;    // in a few words, for the table
  std::string command;  // that repeats it
  Json resolved;        // the scenario with every key, or a trace's header

  ExitCode exit_code = ExitCode::ok;
  bool skipped = false;
  std::string reason;  // for what a divergence does not explain
  std::optional<Divergence> first_divergence;
  Assurance assurance;
  std::vector<std::string> notices;
  Json tested;  // a recorded trainer's model, data, versions and commit

  std::vector<StepResult> steps;
  std::optional<double> earlier_loss;  // the last one before `steps`, in a resumed run
  std::optional<Progress> totals;
  std::optional<DataReport> data;
  std::string weights_sha256;
  std::optional<Execution> execution;
  std::optional<Speed> speed;
  std::optional<Benchmark> benchmark;
  std::optional<ScriptBench> script_bench;
  std::optional<GateResult> gate;
  std::optional<PackFill> packs;
  std::vector<double> predicted_state_bytes;            // of a rank, at each ZeRO stage
  std::vector<std::optional<double>> reference_losses;  // of the reference, training freely
  std::optional<double> drift;  // between the two trainers' last weights, relative to their size
  Json extra = Json::object();  // a command's own fields

  /// Adds a judged step. False if it failed, which then is the first divergence.
  bool add_step(const StepSummary& summary, Comparisons comparisons);
  /// A step that is taken again, after a kill, replaces the lost one.
  void add_unjudged_step(const StepSummary& summary);
  void diverge(int64_t step, Comparison comparison);
  /// Too slow if the whole interval of `speed` lies below `wanted`.
  void require_speedup(std::optional<double> wanted);
  /// Incomplete if it agrees and a required stage was not checked; a failure if `strict` and there
  /// is a warning. Where none is required, the inconclusive stages are.
  void meet(const Demands& demands);
  /// Records why the run could not go on.
  void stop(const std::exception& error);
  /// Runs `body`, and stops if that throws. Bad input is passed on, since it ends the command.
  bool attempt(const std::function<void()>& body);

  /// pass, fail, incomplete, skipped or error.
  std::string verdict() const;
  std::optional<double> final_loss() const;
  /// The comparison that came nearest to its allowance; null if there is none.
  const Comparison* closest() const;
};

/// That of a command which judges nothing.
Assurance no_assurance();

ExitCode exit_code_of(const std::vector<ScenarioResult>& results);
/// The worst of a gate's answers; nothing if it timed nothing.
std::optional<Answer> overall_answer(const std::vector<ScenarioResult>& results);

}  // namespace twinstep
