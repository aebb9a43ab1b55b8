// The stages where a base script defines the model, the loss and the optimizer.

#include "harness/judge/judge.h"
#include "harness/judge/stages/exact.h"
#include "harness/judge/stages/examples.h"

#include <fmt/ranges.h>

namespace twinstep {
namespace {

const BaseStep& base_of(const StepRecord& record) {
  static const BaseStep none;
  return record.base ? *record.base : none;
}

std::vector<double> thresholds_of(const std::vector<Clipping>& clippings) {
  std::vector<double> thresholds;
  thresholds.reserve(clippings.size());
  for (const Clipping& each : clippings)
    thresholds.push_back(std::min(each.max_value.value_or(each.max_norm), 1e30));
  return thresholds;
}

}  // namespace

Judge::Stages Judge::stages_by_base(Step& step) {
  const BaseStep& base = base_of(step.record);
  std::string obstacle = step.record.observed.undecided;
  if (obstacle.empty())
    obstacle = base.runs.empty() ? base.failure : how_runs_differ(base, subject_);
  lacking(Stage::counters, "",
          "base's rate is compared in the update, and nothing else is counted");
  if (base.runs.empty() || !obstacle.empty()) {
    for (const Stage stage :
         {Stage::start, Stage::data, Stage::loss, Stage::gradient, Stage::update})
      lacking(stage, "", obstacle);
    return {&Judge::judge_replicas<Stage::start>, &Judge::judge_replicas<Stage::gradient>,
            &Judge::judge_state};
  }
  const StepRecord counted{.ranks = step.record.ranks, .micro_batches = base.micro_batches};
  step.base.emplace(
      subject_, step.record, base, step.weights, step.changes,
      base_changes_.read(base.changes, false, base.runs[0].raw_gradient, counts_in(counted)));
  coverage_.use({.model = Oracle::base, .objective = Oracle::base, .optimizer = Oracle::base});
  return {&Judge::judge_replicas<Stage::start>, &Judge::judge_start_by_base,
          &Judge::judge_data_by_base,           &Judge::judge_replicas<Stage::gradient>,
          &Judge::judge_gradient_by_base,       &Judge::judge_grad_norm,
          &Judge::judge_update_by_base,         &Judge::judge_state};
}

Comparisons Judge::judge_start_by_base(Step& step) {
  if (auto failure = find_unusable(Stage::start, "weights", parameters_, step.weights))
    return {*failure};
  return step.base && !last_.weights.empty() ? step.base->compare_start(last_.weights)
                                             : Comparisons{};
}

// Two right scripts may feed a model differently, so other data fails only if it shows in the
// gradient.
Comparisons Judge::judge_data_by_base(Step& step) {
  const BaseStep& base = base_of(step.record);
  const ExampleComparison found =
      compare_examples({"head", step.record.observed.account.examples},
                       {"base", base.account.examples}, subject_.precision);
  if (!found.comparable || !step.base)
    return lacking(Stage::data, "", "the two models are not seen to get the same kind of input");
  if (found.comparison.passes()) return {found.comparison};
  const bool has_gradient = step.outcome == Outcome::updated &&
                            !find_unusable_gradient(step.record) &&
                            step.base->gradient_excuse().empty();
  if (has_gradient && !all_pass(step.base->compare_gradient())) return {found.comparison};
  if (has_gradient && found.twins > 0 && vouch_for_gradient(step.base->compare_gradient()))
    warnings_.add({"", "the gradients agree, though " + found.comparison.hint});
  return lacking(Stage::data, "", found.comparison.hint);
}

Comparisons Judge::judge_gradient_by_base(Step& step) {
  if (step.outcome != Outcome::updated || !step.base) return {};
  if (auto failure = find_unusable_gradient(step.record)) return {*failure};
  Comparisons comparisons = step.base->compare_gradient();
  const std::optional<Comparison> loss = step.base->compare_loss();
  if (!all_pass(comparisons)) {
    if (const std::string excuse = step.base->gradient_excuse(); !excuse.empty())
      return lacking(Stage::gradient, "", excuse);
    if (loss && loss->passes()) add_hint(comparisons, "the losses agree");
    if (loss && !loss->passes()) add_hint(comparisons, loss->hint, Cause::loss_differs);
    return comparisons;
  }
  // Scripts that agree may still scale the loss at different points, or report another number.
  if (loss && loss->passes()) {
    comparisons.insert(comparisons.begin(), *loss);
  } else {
    lacking(Stage::loss, "", loss ? loss->hint : "no finite one was seen");
    if (loss && loss->quantity != "loss" && vouch_for_gradient(comparisons))
      warnings_.add({"", "the gradients agree, yet the two log different losses"});
  }
  return comparisons;
}

Comparisons Judge::judge_update_by_base(Step& step) {
  if (step.outcome != Outcome::updated || !step.base) return {};
  const StepRecord& record = step.record;
  const BaseStep& base = base_of(record);
  if (auto failure = find_unusable(Stage::update, "weights", parameters_, record.after.weights))
    return {*failure};
  if (!base.frozen_in_head.empty()) {
    return {unusable(Stage::update, "weights",
                     "base trains it, and head has it frozen or in no optimizer",
                     base.frozen_in_head[0])};
  }
  warnings_.see_update(record, step.weights, subject_.optimizer);
  coverage_.see_update(record);

  Comparisons comparisons;
  if (all_pass(step.base->compare_gradient())) comparisons = step.base->compare_clipped();
  if (!all_pass(comparisons) && !base.gradient_excuse.empty()) comparisons.clear();
  if (!all_pass(comparisons)) return comparisons;
  const std::vector<double> thresholds = thresholds_of(record.observed.clippings);
  if (thresholds.size() == 1 && base.clip_thresholds.size() == 1 &&
      thresholds != base.clip_thresholds) {
    warnings_.add({"", fmt::format("head clips the gradient at {:g}, and base at {:g}",
                                   thresholds[0], base.clip_thresholds[0])});
  }
  Comparisons update = step.base->compare_update();
  if (!all_pass(update) && !base.update_excuse.empty())
    update = lacking(Stage::update, "", base.update_excuse);
  std::ranges::move(update, std::back_inserter(comparisons));
  return comparisons;
}

}  // namespace twinstep
