// The stages `grad_norm` and `update`.

#include "harness/judge/hints/update_hints.h"
#include "harness/judge/judge.h"
#include "harness/judge/noise/allowance.h"
#include "harness/judge/stages/clipping.h"
#include "harness/judge/stages/exact.h"

#include <fmt/format.h>

namespace twinstep {
namespace {

constexpr const char* kKnownOptimizers =
    "the reference has SGD, Adam, AdamW, LAMB, Muon and Adafactor";

}  // namespace

Comparisons Judge::judge_grad_norm(Step& step) {
  if (step.outcome != Outcome::updated) return {};
  const StepRecord& record = step.record;
  Comparisons comparisons = compare_given_norms(record);
  const auto with_cause = [&](Comparison comparison, double norm) {
    const std::string cause = sharded_norm_hint(record, norm, comparison.allowed);
    if (!comparison.passes() && !cause.empty()) comparison.hint += ": " + cause;
    return comparison;
  };
  if (!all_pass(comparisons))
    return {with_cause(comparisons[0], record.observed.clippings[0].norm.value_or(0))};
  if (auto failure = find_clipping_by_shard(record, step.weights)) return {*failure};
  if (Comparisons replicas = judge_replicas<Stage::grad_norm>(step); !replicas.empty())
    return replicas;

  const std::optional<double>& norm = record.summary.grad_norm;
  if (!norm && comparisons.empty())
    return lacking(Stage::grad_norm, "norm", "the trainer reported no norm");
  if (!norm) return comparisons;
  Comparison comparison = update_check_.compare_norm(record.gradient, *norm);
  // Code that clips by itself reports the norm that it found.
  if (!comparison.passes() && !record.observed.raw_gradient.empty()) {
    const Comparison before = update_check_.compare_norm(record.observed.raw_gradient, *norm);
    if (before.passes()) comparison = before;
  }
  if (!comparison.passes()) {
    comparison.hint = norm_hint(record.gradient, *norm, comparison.allowed);
    comparison = with_cause(comparison, *norm);
  }
  comparisons.push_back(comparison);
  return comparisons;
}

Comparisons Judge::judge_update(Step& step) {
  if (step.outcome != Outcome::updated) return {};
  const StepRecord& record = step.record;
  if (auto failure = find_unusable(Stage::update, "weights", parameters_, record.after.weights))
    return {*failure};
  for (const Parameter& parameter : parameters_) {
    const ParameterGroup group = record.group_of(parameter.name, subject_.optimizer);
    if (group.unknown || (!record.groups.empty() && !record.groups.contains(parameter.name)))
      continue;
    for (const std::string& slot : group.optimizer.slots(parameter.shape.size())) {
      const TensorMap& found = record.after.slot(slot);
      if ((found.empty() && !script_) || (group.guessed && !found.contains(parameter.name)))
        continue;
      const Parameter expected{parameter.name, slot_shape(slot, parameter.shape), parameter.role};
      if (auto failure = find_unusable(Stage::update, slot, {expected}, found)) return {*failure};
    }
  }
  warnings_.see_update(record, step.weights, subject_.optimizer);
  if (subject_.inferred) coverage_.see_update(record);

  Comparisons comparisons = compare_applied_gradient(step);
  if (all_pass(comparisons))
    std::ranges::move(compare_update(step), std::back_inserter(comparisons));
  return comparisons;
}

Comparisons Judge::compare_applied_gradient(const Step& step) {
  const StepRecord& record = step.record;
  if (record.observed.clippings.empty() && record.observed.applied_gradient.empty()) return {};
  const Clipped expected = replay_clippings(record);
  Comparison comparison = compare_clipped(record.applied_gradient(), expected);
  if (comparison.passes()) return {comparison};
  if (record.observed.applied_gradient.empty()) {
    comparison.hint = "the gradient was not clipped";
    return {comparison};
  }

  const Edit edit =
      edits_after_clipping_.classify(expected.gradient, record.applied_gradient(), step.weights);
  comparison.hint = "after clipping, the trainer's own code " + edit.description;
  // A threshold that was declared, and not seen in a call, must be the one that is used.
  const bool declared = std::ranges::any_of(record.observed.clippings, [](const Clipping& each) {
    return !each.norm && !each.max_value;
  });
  if (edit.kind == EditKind::clipping && !declared) {
    notices_.insert(comparison.hint);
    return {};
  }
  if (edit.kind == EditKind::other && subject_.inferred)
    return lacking(Stage::update, "", comparison.hint + "; leave that out to decide");
  return {comparison};
}

Comparisons Judge::compare_update(const Step& step) {
  const StepRecord& record = step.record;
  const auto any_group = [&](bool ParameterGroup::* property) {
    return std::ranges::any_of(record.groups,
                               [&](const auto& each) { return (*each.second).*property; });
  };
  if (!subject_.knows_optimizer || any_group(&ParameterGroup::unknown)) {
    lacking(Stage::update, "optimizer",
            fmt::format("the optimizer is not known: {}; to check the rest, use --require gradient",
                        kKnownOptimizers));
    if (!subject_.knows_optimizer) return {};
  }
  const int64_t number = progress_.updates + 1;
  const UpdateCheck before = update_check_;
  Comparisons comparisons = update_check_.compare_update(record, step.weights, number);
  const Comparison* worst = worst_of(comparisons);
  if (worst != nullptr && !worst->passes()) {
    const std::string hint = update_hint({before, record, step.weights, number, comparisons});
    const auto may_be_meant = [&](const Comparison& each) {
      return each.passes() || record.group_of(each.tensor, subject_.optimizer).guessed;
    };
    if (std::ranges::all_of(comparisons, may_be_meant)) {
      const OptimizerSpec guess = record.group_of(worst->tensor, subject_.optimizer).optimizer;
      return lacking(Stage::update, "",
                     fmt::format("the optimizer is not known: it has the settings of {0}, and does "
                                 "not step as that does{1}; if it should, derive it from PyTorch's",
                                 name_of(guess.algorithm), hint.empty() ? "" : " (" + hint + ")"));
    }
    add_hint(comparisons, hint);
  }
  if (worst != nullptr) coverage_.use({.optimizer = Oracle::reference});
  return comparisons;
}

}  // namespace twinstep
