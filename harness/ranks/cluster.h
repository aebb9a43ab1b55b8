#pragma once

#include "harness/input/scenario/scenario.h"
#include "harness/ranks/rank_pool.h"
#include "harness/result/result.h"
#include "harness/spec/trainer.h"
#include "optimized/checkpoint/store.h"

namespace twinstep {

/// All the ranks of the optimized trainer, as one Trainer.
class Cluster final : public Trainer {
 public:
  /// With `launched` null, it starts the ranks itself.
  Cluster(Scenario scenario, Ranks* launched)
      : scenario_(std::move(scenario)), launched_(launched) {}
  /// Takes its ranks from the pool, and returns them there instead of ending them.
  Cluster(Scenario scenario, RankPool& pool) : scenario_(std::move(scenario)), pool_(&pool) {}
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  ~Cluster() override { stop(); }

  /// Assembles a new trainer on every rank, from the first weights or from a checkpoint.
  void start(const ZeroSpec& zero, const std::optional<Path>& checkpoint = {});
  /// Ends the processes that it started, so that the next `start` gets new ones.
  void stop();
  /// Kills one of those processes, and checks that its loss is noticed. The rest end too.
  void kill(int rank);
  /// As `kill`, for rank 0 between two files of a checkpoint.
  void kill_in_save(const optimized::CheckpointStore& store);

  StepSummary step() override;
  StepRecord recorded_step() override { return recorded_step(/*tapped=*/false); }
  /// With `tapped`, each rank also measures its modules.
  StepRecord recorded_step(bool tapped);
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

  Json save_arguments(const optimized::CheckpointStore& store) const;
  void expect_loss(int rank, const std::function<void()>& action);

  Scenario scenario_;
  Ranks* launched_ = nullptr;
  RankPool* pool_ = nullptr;
  std::unique_ptr<ChildRanks> children_;
};

}  // namespace twinstep
