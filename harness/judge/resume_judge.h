#pragma once

#include "harness/judge/coverage.h"
#include "harness/spec/step_record.h"

namespace twinstep {

/// Judges the steps of a resumed run by the same steps of one that was not stopped. What a
/// checkpoint restores must be exact. What is computed from it may differ by rounding.
class ResumeJudge {
 public:
  explicit ResumeJudge(Precision precision) : precision_(precision) {}

  /// The comparisons up to and including the first stage that fails. In the first call, both
  /// records must have the optimizer's state before the step.
  Comparisons judge(const StepRecord& resumed, const StepRecord& unbroken);
  Assurance assurance() const { return coverage_.assurance(); }

 private:
  Comparisons judge_start(const StepRecord& resumed, const StepRecord& unbroken);
  Comparisons judge_data(const StepRecord& resumed, const StepRecord& unbroken);
  Comparisons judge_rate(const StepRecord& resumed, const StepRecord& unbroken);
  Comparisons judge_gradient(const StepRecord& resumed, const StepRecord& unbroken);
  Comparisons judge_update(const StepRecord& resumed, const StepRecord& unbroken);

  Precision precision_;
  bool first_ = true;
  bool together_ = true;  // their weights are still equal, so a gradient can be compared
  Coverage coverage_;
};

}  // namespace twinstep
