#pragma once

#include "harness/ranks/cluster.h"
#include "harness/timing/timed_trainer.h"

namespace twinstep {

/// The optimized trainer, on ranks of its own.
class TimedOptimizedTrainer final : public TimedTrainer {
 public:
  explicit TimedOptimizedTrainer(const Scenario& scenario) : cluster_(scenario, nullptr) {
    cluster_.start(scenario.training.zero);
  }

  void warm_up() override { cluster_.warm_up(); }
  StepReport step() override {
    const StepSummary summary = cluster_.step();
    return {.loss = summary.loss, .totals = summary.progress};
  }
  void rest() override { cluster_.rest(); }
  std::optional<int64_t> peak_resident_bytes() override {
    int64_t bytes = 0;
    for (const RankMemory& rank : cluster_.describe().ranks) bytes += rank.peak_resident_bytes;
    return bytes;
  }

  Cluster& cluster() { return cluster_; }

 private:
  Cluster cluster_;
};

}  // namespace twinstep
