#pragma once

#include "harness/contract/trainer.h"
#include "harness/launch/child_ranks.h"
#include "harness/result/result.h"
#include "harness/scenario/scenario.h"
#include "optimized/checkpoint/store.h"

namespace twinstep {

/// All the ranks of the optimized trainer, as one Trainer.
class Cluster final : public Trainer {
 public:
  /// With `launched` null, it starts the ranks itself.
  Cluster(Scenario scenario, Ranks* launched)
      : scenario_(std::move(scenario)), launched_(launched) {}

  /// Assembles a new trainer on every rank, from the first weights or from a checkpoint.
  void start(const ZeroSpec& zero, const std::optional<Path>& checkpoint = {});
  /// Ends the processes that it started, so that the next `start` gets new ones.
  void stop() { children_.reset(); }
  /// Kills one of those processes, and checks that its loss is noticed. The rest end too.
  void kill(int rank);

  StepSummary step() override;
  StepRecord recorded_step() override;
  TensorMap weights() override;

  /// See RankTrainer::warm_up.
  void warm_up();
  /// Takes a step, and returns where each rank spent its time.
  std::vector<Timeline> profiled_step();

  void overflow_next_step(int rank);
  void save(const optimized::CheckpointStore& store);
  /// Lets the ranks' threads sleep.
  void rest();

  Execution describe();

 private:
  std::vector<Message> call(const char* verb, Json arguments = Json::object());

  Scenario scenario_;
  Ranks* launched_;
  std::unique_ptr<ChildRanks> children_;
};

}  // namespace twinstep
