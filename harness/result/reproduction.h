#pragma once

#include "harness/input/scenario/scenario.h"
#include "harness/result/result.h"

namespace twinstep {

/// A bug's scenario, run on the fixed trainer and on the broken one.
struct Reproduction {
  Scenario scenario;
  Bug bug;
  std::string command;  // that repeats it
  // The two runs on the first seed that did not reproduce, or else on the first seed.
  ScenarioResult fixed;
  ScenarioResult broken;
  /// The broken trainer's verdict with the bug's `hidden_by` set, if that was run.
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
