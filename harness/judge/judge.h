#pragma once

#include "harness/judge/base_check.h"
#include "harness/judge/coverage.h"
#include "harness/judge/stages/dataset_check.h"
#include "harness/judge/stages/gradient_check.h"
#include "harness/judge/stages/sharding.h"
#include "harness/judge/stages/term_weights.h"
#include "harness/judge/stages/update_check.h"
#include "harness/judge/warnings.h"

#include <set>

namespace twinstep {

/// What a scenario says must happen. A trace has none: its documents and rates are its own word.
struct Script {
  TrainingSpec training;
  const Corpus* corpus = nullptr;
  TensorMap first_weights;
  std::set<int64_t> forced_overflows;  // steps
};

/// What a trace may say of its run beside its steps.
struct Declared {
  int64_t steps_before = 0;
  int64_t updates_before = 0;
  std::optional<int64_t> schedule_steps;  // with it, rates must follow the optimizer's schedule
  std::optional<DatasetCheck> dataset;
  std::set<Cause> accepted;
};

/// Judges step records, one at a time and in order. Each stage is judged from the subject's own
/// inputs to that stage, so errors neither add up over steps nor cancel between stages.
/// A copy goes on from the same step, so one can be kept to return to.
class Judge {
 public:
  /// For a trace.
  explicit Judge(const Subject& subject, Declared declared = {});
  /// For a trainer that follows a script and sums widely.
  explicit Judge(Script script, at::Device device = at::kCPU);

  /// The comparisons of every stage, up to and including the first stage that fails.
  /// `script` answers in place of the record's stored runs.
  Comparisons judge(const StepRecord& record, Replayer* script = nullptr);

  /// What the steps so far have and have not shown.
  Assurance assurance() const;
  /// How the judge read what a trainer's own code did.
  std::set<std::string> notices() const;

  /// The judge's own count.
  const Progress& progress() const { return progress_; }

 private:
  /// What the stages of one step share.
  struct Step {
    const StepRecord& record;
    TensorMap weights;                // that it began from
    std::vector<Document> documents;  // that it should have taken
    int64_t targets = 0;
    Outcome outcome = Outcome::updated;  // by the subject's account
    Changes changes;                     // by its own code, before any clipping of PyTorch's
    Replayer* plain = nullptr;           // its own code, or plain code that stands for it
    std::optional<ReferenceReplayer> reference;
    std::optional<GradientCheck> check;  // by one of those two
    std::optional<BaseCheck> base;
  };
  using Stages = std::vector<Comparisons (Judge::*)(Step&)>;

  Comparisons judge_start(Step& step);
  Comparisons judge_data(Step& step);
  Comparisons judge_loss(Step& step);
  Comparisons judge_gradient(Step& step);
  Comparisons judge_grad_norm(Step& step);
  Comparisons judge_update(Step& step);
  Comparisons judge_counters(Step& step);
  Comparisons judge_state(Step& step);

  template <Stage stage>
  Comparisons judge_replicas(Step& step) {
    return compare_replicas(step.record, stage, subject_.precision);
  }

  Comparisons judge_sampled_gradient(Step& step, const Sample& sample);

  // Where a base script is the oracle.
  Stages stages_by_base(Step& step);
  Comparisons judge_start_by_base(Step& step);
  Comparisons judge_data_by_base(Step& step);
  Comparisons judge_gradient_by_base(Step& step);
  Comparisons judge_update_by_base(Step& step);
  std::optional<Comparison> find_unusable_gradient(const StepRecord& record) const;

  // Where the run that was not stopped is the oracle of a resumed one.
  Comparisons judge_start_of_resume(Step& step);
  Comparisons judge_data_of_resume(Step& step);
  Comparisons judge_rate_of_resume(Step& step);
  Comparisons judge_gradient_of_resume(Step& step);
  Comparisons judge_update_of_resume(Step& step);
  Comparisons judge_state_of_resume(Step& step);

  Stages stages_of(Step& step);

  /// To the comparisons of the whole model, which may have failed.
  void add_modules(const StepRecord& record, Comparisons& all);
  void add_laws(const StepRecord& record, Comparisons& all);
  /// Gives the failures, of which there is one, their causes and their lines of code.
  void explain(const StepRecord& record, Comparisons& all) const;
  void set_accepted_aside(Comparisons& all);
  bool is_accepted(const Warning& warning) const;
  void note_accepted(const Comparison& failure);

  static Comparisons compare_gradient(GradientCheck& check, const StepRecord& record,
                                      const TensorMap& found, double share = 1);
  /// `found` is the record's gradient, before any change that is no constant.
  Comparisons compare_weighed(Step& step, GradientCheck& check, const TensorMap& found,
                              double& share);
  Comparisons compare_changed(Step& step, GradientCheck& check, double& share);
  /// Those of a gradient that passes, and those of the loss that was seen or logged.
  Comparisons with_loss(const StepRecord& record, GradientCheck& check, double share,
                        Comparisons comparisons);
  Comparisons compare_as_written(const Step& step, const TensorMap& weights);
  Comparisons compare_applied_gradient(const Step& step);
  Comparisons compare_update(const Step& step);
  TensorMap frozen_in(const TensorMap& weights) const;
  Comparison compare_rate(const Step& step, int64_t total_steps, double roundoff) const;
  Outcome outcome_of(const Step& step) const;
  Comparison compare_outcome(const Step& step) const;
  Comparisons lacking(Stage stage, const std::string& quantity, const std::string& reason = "");

  Subject subject_;
  std::optional<Script> script_;
  Declared declared_;
  std::vector<Parameter> parameters_;  // that are trained
  TensorMap frozen_;
  UpdateCheck update_check_;
  OptimizerState last_;  // the last step's outputs
  Progress progress_;
  FlopCount executed_;  // the trainer's own total, as last judged
  TermWeights term_weights_;
  ChangeReader changes_;
  ChangeReader changes_after_clipping_;
  ChangeReader base_changes_;
  std::optional<double> first_rate_;
  bool together_ = true;            // a resumed run's weights are still the unbroken one's
  std::set<std::string> differed_;  // the state that was not the unbroken run's after the last step
  std::set<Cause> accepted_so_far_;
  Coverage coverage_;
  Warnings warnings_;
  std::set<std::string> notices_;
};

}  // namespace twinstep
