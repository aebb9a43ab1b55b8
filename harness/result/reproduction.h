#pragma once

#include "harness/input/scenario/scenario.h"
#include "harness/result/result.h"

namespace twinstep {

/// A bug's scenario, run on the fixed trainer and on the broken one.
struct Reproduction {
  Scenario scenario;
  Bug bug;
  std::string command;  // that repeats it
  // Of the first seed that went wrong, or else of the first.
  ScenarioResult fixed;
  ScenarioResult broken;
  /// Of the broken trainer with the bug's `hidden_by` set, if that was run.
  std::optional<std::string> verdict_without_trigger;

  int64_t seeds = 0;
  int64_t caught = 0;       // seeds on which the fixed one passed and the broken one diverged,
  int64_t as_declared = 0;  // and did so where the scenario says
  std::string failure;      // why it did not reproduce

  /// The largest difference between the two loss curves, relative to the fixed one. Nothing if no
  /// step has a loss in both.
  std::optional<double> loss_gap() const;
  /// A pass if it reproduced; its first divergence is the broken run's.
  ScenarioResult result() const;
};

}  // namespace twinstep
