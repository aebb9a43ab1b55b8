#include "harness/judge/judge.h"

#include "harness/judge/noise/allowance.h"
#include "harness/judge/stages/counter_check.h"
#include "harness/judge/stages/exact.h"
#include "reference/optimizers/optimizer.h"
#include "reference/progress.h"

#include <fmt/format.h>

#include <algorithm>

namespace twinstep {
namespace {

// Adds a comparison for the weights and for each slot, where both states have them.
void compare_states(Stage stage, const std::string& suffix, const OptimizerState& found,
                    const OptimizerState& expected, Comparisons& comparisons) {
  const auto compare = [&](const std::string& part, const TensorMap& own, const TensorMap& twins,
                           const char* hint_if_zero) {
    if (own.empty() || twins.empty()) return;
    Comparison& comparison =
        comparisons.emplace_back(compare_exactly(stage, part + suffix, own, twins));
    if (!comparison.passes() && reference::global_norm(own) == 0) comparison.hint = hint_if_zero;
  };
  compare("weights", found.weights, expected.weights, "the weights are zero");
  for (const auto& [slot, tensors] : found.slots) {
    compare(slot, tensors, expected.slot(slot), "the moments were reset to zero");
  }
}

}  // namespace

Judge::Judge(const Subject& subject, Declared declared)
    : subject_(subject),
      declared_(std::move(declared)),
      parameters_(subject.trained.empty() ? parameters_of(subject.model) : subject.trained),
      update_check_(subject),
      progress_{.steps = declared_.steps_before, .updates = declared_.updates_before},
      term_weights_(declared_.accepted) {}

Judge::Judge(Script script, at::Device device)
    : Judge(Subject{.model = script.training.model,
                    .precision = script.training.precision,
                    .objective = script.training.objective,
                    .optimizer = script.training.optimizer,
                    .sums_widely = true,
                    .shares_prefixes = script.training.batch.packs_trees(),
                    .device = device}) {
  last_.weights = std::move(script.first_weights);
  for (const auto& [name, weight] : last_.weights) {
    last_.set_slots_of(name,
                       copy_as(reference::first_slots(subject_.optimizer, weight), at::kFloat));
  }
  progress_ = reference::first_progress(script.training);
  script_ = std::move(script);
}

Judge::Stages Judge::stages_of(Step& step) {
  if (step.record.base) return stages_by_base(step);
  if (step.record.unbroken) {
    coverage_.use({.model = Oracle::own, .objective = Oracle::own, .optimizer = Oracle::own});
    return {&Judge::judge_start_of_resume,  &Judge::judge_data_of_resume,
            &Judge::judge_rate_of_resume,   &Judge::judge_gradient_of_resume,
            &Judge::judge_update_of_resume, &Judge::judge_state_of_resume};
  }
  return {&Judge::judge_replicas<Stage::start>,
          &Judge::judge_start,
          &Judge::judge_data,
          &Judge::judge_loss,
          &Judge::judge_replicas<Stage::gradient>,
          &Judge::judge_gradient,
          &Judge::judge_grad_norm,
          &Judge::judge_update,
          &Judge::judge_counters,
          &Judge::judge_state};
}

Comparisons Judge::judge(const StepRecord& record, Replayer* script) {
  if (!script_ && progress_.steps == declared_.steps_before)
    frozen_ = frozen_in(record.before.weights);
  if (!script_) update_check_.start_from(record.before);
  Step step{.record = record,
            .weights = record.before.weights.empty() ? last_.weights
                                                     : only(record.before.weights, parameters_),
            .documents = script_ ? reference::documents_of_step(script_->training, *script_->corpus,
                                                                progress_.steps + 1)
                                 : record.documents};
  if (script_ && subject_.objective.takes_rollouts())
    copy_clipped(record.documents, step.documents);
  for (const Document& document : step.documents) step.targets += document.targets();
  step.outcome = outcome_of(step);
  StoredReplayer stored(record.plain_runs, record.plain_updates);
  step.plain = script != nullptr ? script : &stored;
  step.changes = changes_.read(
      record.observed.changes, false, record.observed.raw_gradient, counts_in(record),
      record.sample ? std::optional(record.sample->norms.back().exact) : std::nullopt);

  Comparisons all;
  for (const auto stage : stages_of(step)) {
    std::ranges::move((this->*stage)(step), std::back_inserter(all));
    const bool ends_passes = stage == &Judge::judge_gradient ||
                             stage == &Judge::judge_gradient_by_base ||
                             (stage == &Judge::judge_loss && !all_pass(all));
    if (ends_passes && step.outcome == Outcome::updated) {
      add_modules(record, all);
      add_laws(record, all);
    }
    if (all_pass(all)) continue;
    explain(record, all);
    set_accepted_aside(all);
    if (!all_pass(all)) break;
  }
  coverage_.add_step(all);
  if (!all_pass(all)) warnings_.cut_short();
  for (const Warning& warning : record.observed.warnings) warnings_.add(warning);
  notices_.insert(record.observed.notices.begin(), record.observed.notices.end());

  const TrainingSpec counting = script_ ? script_->training : TrainingSpec{};
  progress_ = reference::advance(progress_, counting, step.documents,
                                 step.reference ? step.reference->needed_flops() : 0, step.outcome);
  last_ = {only(record.after.weights, parameters_), record.after.slots};
  if (record.summary.progress) executed_ = record.summary.progress->flops.executed;
  if (record.unbroken)
    together_ = together_ && distance(record.after.weights, record.unbroken->after.weights) == 0;
  if (last_.weights.empty()) last_.weights = step.weights;
  return all;
}

TensorMap Judge::frozen_in(const TensorMap& weights) const {
  TensorMap frozen = weights;
  for (const Parameter& parameter : parameters_) frozen.erase(parameter.name);
  return frozen;
}

Outcome Judge::outcome_of(const Step& step) const {
  if (step.record.summary.outcome) return *step.record.summary.outcome;
  // Without a target, other trainers either skip the step or take it with a gradient of zero.
  const bool skipped =
      step.targets == 0 && !step.documents.empty() &&
      compare_exactly(Stage::state, "", step.record.after.weights, step.weights).passes();
  return skipped ? Outcome::no_targets : Outcome::updated;
}

// A scripted trainer owes us every input. A trace may lack one, and then the verdict says so.
Comparisons Judge::lacking(Stage stage, const std::string& quantity, const std::string& reason) {
  if (script_) return {unusable(stage, quantity, "the trainer did not report it")};
  coverage_.leave_undecided(stage, reason.empty() ? "the trace has no " + quantity : reason);
  return {};
}

Comparisons Judge::judge_start(Step& step) {
  if (auto failure = find_unusable(Stage::start, "weights", parameters_, step.weights)) {
    return {*failure};
  }
  TensorMap all = step.weights;
  all.insert(frozen_.begin(), frozen_.end());
  if (subject_.knows_model && !step.documents.empty() && step.record.plain_runs.empty() &&
      all.size() != parameters_of(subject_.model).size()) {
    return {find_unusable(Stage::start, "weights", parameters_of(subject_.model), all)
                .value_or(Comparison{})};
  }
  OptimizerState before = step.record.before;
  const auto is_missing = [&](const std::string& slot) { return before.slot(slot).empty(); };
  if (script_ &&
      (before.weights.empty() || std::ranges::any_of(subject_.optimizer.slots(), is_missing))) {
    return lacking(Stage::start, "weights and moments");
  }
  // An optimizer whose first turn comes later brings moments that no step has shown.
  for (auto& [slot, tensors] : before.slots) {
    const TensorMap& known = last_.slot(slot);
    std::erase_if(tensors, [&](const auto& each) { return !known.contains(each.first); });
  }
  Comparisons comparisons;
  compare_states(Stage::start, "", before, last_, comparisons);
  if (subject_.inferred && !all_pass(comparisons)) {
    const std::string reason = fmt::format(
        "the script changes {} between the optimizer's steps; if that is meant, check with "
        "--require gradient",
        worst_of(comparisons)->tensor);
    coverage_.leave_undecided(Stage::update, reason);
    return lacking(Stage::start, "", reason);
  }
  return comparisons;
}

Comparisons Judge::judge_data(Step& step) {
  const std::optional<Progress>& found = step.record.summary.progress;
  if (declared_.dataset && !step.documents.empty()) {
    return declared_.dataset->compare(step.documents, declared_.steps_before == 0);
  }
  if (!script_ || !found)
    return lacking(Stage::data, "counts", "no data set was declared; give the recorder `dataset=`");
  const Progress expected =
      reference::advance(progress_, script_->training, step.documents, 0, step.outcome);
  return {compare_documents(step.record.documents, step.documents),
          compare_counts(Stage::data, "count of documents", found->documents, expected.documents),
          compare_counts(Stage::data, "count of tokens", found->tokens, expected.tokens),
          compare_counts(Stage::data, "count of targets", found->targets, expected.targets)};
}

// Near the limit of fp16, two right trainers may differ on whether a step overflows. So the
// subject's word is taken, unless the script forces an overflow or the gradients are far from one.
Comparison Judge::compare_outcome(const Step& step) const {
  Outcome expected = Outcome::updated;
  if (step.targets == 0) {
    expected = Outcome::no_targets;
  } else if (script_ && script_->forced_overflows.contains(progress_.steps + 1)) {
    expected = Outcome::overflow;
  } else if (step.outcome == Outcome::overflow && subject_.precision == Precision::fp16 &&
             step.reference && !step.reference->has_ample_headroom()) {
    expected = step.outcome;
  }
  if (step.outcome == expected) return {.stage = Stage::counters, .quantity = "outcome"};
  return {.stage = Stage::counters,
          .quantity = "outcome",
          .error = 1,
          .hint = fmt::format("the step's outcome is {}, and should be {}", name_of(step.outcome),
                              name_of(expected))};
}

Comparison Judge::compare_rate(const Step& step, int64_t total_steps, double roundoff) const {
  const double rate = reference::learning_rate(subject_.optimizer, progress_.updates, total_steps);
  return compare_numbers("learning rate", step.record.summary.lr, rate,
                         roundoff * subject_.optimizer.lr);
}

Comparisons Judge::judge_counters(Step& step) {
  const StepSummary& summary = step.record.summary;
  if (declared_.schedule_steps) {  // which another trainer may compute in fp32
    return {compare_rate(step, *declared_.schedule_steps, chain_roundoff(at::kFloat))};
  }
  if (!script_ || !summary.progress || !step.reference)
    return lacking(Stage::counters, "counters",
                   "no schedule was declared; compare with a script in --base, or give a Recorder "
                   "`schedule=`");
  const TrainingSpec& training = script_->training;
  const Progress& found = *summary.progress;
  const Progress expected = reference::advance(progress_, training, step.documents,
                                               step.reference->needed_flops(), step.outcome);

  Comparisons all{compare_outcome(step),
                  compare_counts(Stage::counters, "step", summary.step, expected.steps)};
  std::ranges::move(compare_totals(found, expected, progress_), std::back_inserter(all));
  all.push_back(compare_rate(step, training.steps, 16 * 0x1p-53));
  // The reference trainer has no micro-batches, and tallies no products.
  if (!step.record.rows.empty() || found.flops.executed != 0) {
    std::ranges::move(compare_work(training, step.record, found.flops.executed, executed_),
                      std::back_inserter(all));
  }
  return all;
}

Comparisons Judge::judge_state(Step& step) {
  const StepRecord& record = step.record;
  Comparisons comparisons = judge_replicas<Stage::state>(step);
  if (step.outcome != Outcome::updated) {
    compare_states(Stage::state, " after a skipped step", record.after, {step.weights, last_.slots},
                   comparisons);
  }
  for (const auto& [name, weight] : frozen_in(record.after.weights)) {
    if (!frozen_.contains(name)) continue;
    comparisons.push_back(
        compare_exactly(Stage::state, "frozen weights", {{name, weight}}, {{name, frozen_[name]}}));
  }
  if (record.working_weights.empty()) {
    std::ranges::move(lacking(Stage::state, "working weights"), std::back_inserter(comparisons));
  }
  if (record.working_weights.empty()) return comparisons;
  // Another trainer's may each be wider than its products, as adapters are.
  TensorMap rounded = copy_as(record.after.weights, dtype_of(subject_.precision));
  for (const auto& [name, working] : record.working_weights[0]) {
    if (!script_ && rounded.contains(name))
      rounded[name] = record.after.weights.at(name).to(working.scalar_type());
  }
  for (size_t rank = 0; rank < record.working_weights.size(); ++rank) {
    comparisons.push_back(compare_exactly(Stage::state,
                                          fmt::format("working weights of rank {}", rank),
                                          record.working_weights[rank], rounded));
    if (comparisons.back().passes()) continue;
    comparisons.back().cause = Cause::not_copied_back;
    if (!script_)
      comparisons.back().hint = "the weights that the next pass reads are not the master weights";
  }
  return comparisons;
}

Assurance Judge::assurance() const {
  Assurance assurance = coverage_.assurance();
  assurance.warnings = warnings_.all();
  std::erase_if(assurance.warnings, [&](const Warning& each) { return is_accepted(each); });
  return assurance;
}

}  // namespace twinstep
