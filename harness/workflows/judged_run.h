#pragma once

#include "harness/io/process/temporary_folder.h"
#include "harness/ranks/script_player.h"
#include "harness/workflows/job.h"

namespace twinstep {

/// One pass through the scenario's script, with checkpoints of its own if it needs any.
class Pass {
 public:
  Pass(const Job& job, Cluster& cluster, std::vector<std::string>& notices);
  ScriptPlayer* operator->() { return player_.get(); }

 private:
  std::optional<TemporaryFolder> folder_;
  std::unique_ptr<optimized::CheckpointStore> store_;
  std::unique_ptr<ScriptPlayer> player_;
};

struct Judging {
  int threads = 1;  // of the reference
  int64_t last_step = INT64_MAX;
  bool past_divergence = false;  // trains on, unjudged, for the loss curve
  std::function<void(int64_t step)> before_step;
};

/// Records the optimized trainer and judges it, step by step, into `result`. Returns the last
/// weights that passed. Throws if the run cannot finish.
TensorMap judge_run(const Job& job, Cluster& cluster, const Judging& judging,
                    ScenarioResult& result);

/// Recording synchronises, and can hide a race. So a run without it must end as the judged one did:
/// bit for bit on the CPU. A GPU's atomic sums vary, and may carry it `gpu_allowance` away.
bool ends_as_judged(const Job& job, Cluster& cluster, const TensorMap& judged, double gpu_allowance,
                    ScenarioResult& result);

/// Runs the scenario once more, unrecorded, and requires the judged weights and counters. On a GPU
/// it does nothing: the allowance comes from the reference, which only a timed run trains.
void repeat_unrecorded(const Job& job, Cluster& cluster, const TensorMap& judged,
                       ScenarioResult& result);

/// A verdict without timing, on ranks from the pool. A run that cannot finish is a result too.
ScenarioResult judge_quickly(const Job& job, RankPool& pool, const Judging& judging,
                             bool repeat = false);

}  // namespace twinstep
