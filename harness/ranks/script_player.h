#pragma once

#include "harness/ranks/cluster.h"

namespace twinstep {

/// Takes a cluster through a scenario: plays the script's events and saves its checkpoints.
/// The caller takes each step, between `before_step` and `after_step`.
class ScriptPlayer {
 public:
  /// Starts the cluster from the store's newest checkpoint, or else from the first weights.
  /// Without a store nothing is saved, and the script may not restart or kill.
  ScriptPlayer(const Scenario& scenario, Cluster& cluster, const optimized::CheckpointStore* store,
               std::vector<std::string>& notices);

  /// The steps that the cluster has taken. A kill sets it back to `saved_steps`.
  int64_t steps() const { return steps_; }
  int64_t saved_steps() const { return saved_steps_; }
  bool finished() const { return steps_ >= scenario_.training.steps; }
  /// The counters of the checkpoint that it last started from, if any.
  const std::optional<Progress>& resumed_from() const { return resumed_from_; }

  void before_step();
  void after_step();
  /// Saves, unless this step is saved already.
  void save();

 private:
  void resume();
  void play_due_events();

  const Scenario& scenario_;
  Cluster& cluster_;
  const optimized::CheckpointStore* store_;
  std::vector<std::string>& notices_;
  ZeroSpec zero_;
  size_t next_event_ = 0;
  int64_t steps_ = 0;
  int64_t saved_steps_ = 0;
  std::optional<Progress> resumed_from_;
};

}  // namespace twinstep
