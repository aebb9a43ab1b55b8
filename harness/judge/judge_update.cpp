// The stages `grad_norm` and `update`.

#include "harness/judge/hints/update_hints.h"
#include "harness/judge/judge.h"
#include "harness/judge/noise/allowance.h"
#include "harness/judge/stages/clipping.h"
#include "harness/judge/stages/exact.h"
#include "harness/judge/stages/replayed_update.h"
#include "harness/judge/stages/sampled_update.h"

#include <fmt/format.h>

namespace twinstep {
namespace {

// 16-bit weights hide a wrong count or setting in a class of the user's. Its own replay in fp64
// shows it. Empty if there is none.
Comparisons find_hidden_setting(const UpdateCheck& check, const StepRecord& record,
                                const TensorMap& weights, int64_t number, double first_rate) {
  if (record.plain_updates.empty()) return {};
  StepRecord replayed = record;
  TensorMap widened;
  for (const auto& [name, change] : record.plain_updates[0].tensors) {
    if (weights.at(name).element_size() != 2 || !record.group_of(name, check.optimizer()).guessed)
      continue;
    widened[name] = weights.at(name).to(at::kFloat);
    replayed.after.weights[name] = widened[name].add(change).to(at::kFloat);
  }
  Comparisons all = UpdateCheck(check).compare_update(replayed, widened, number);
  if (all_pass(all)) return {};
  const auto setting = wrong_setting({check, replayed, widened, number, all, first_rate});
  if (!setting) return {};
  add_hint(all, setting->hint, setting->cause);
  return all;
}

}  // namespace

Comparisons Judge::judge_grad_norm(Step& step) {
  if (step.outcome != Outcome::updated) return {};
  const StepRecord& record = step.record;
  if (auto failure = find_clipping_before_unscaling(record)) return {*failure};
  if (std::ranges::count(record.observed.changes, ChangeKind::unscaling, &GradientChange::kind) > 0)
    return lacking(Stage::grad_norm, "", "it was taken with the loss scale");
  Comparisons comparisons = compare_given_norms(record);
  const auto with_cause = [&](Comparison comparison, double norm) {
    const std::string cause = sharded_norm_hint(record, norm, comparison.allowed);
    if (!comparison.passes() && !cause.empty()) comparison.hint += ": " + cause;
    return comparison;
  };
  if (!all_pass(comparisons))
    return {with_cause(comparisons[0], record.observed.clippings[0].norm.value_or(0))};
  if (auto failure = find_clipping_by_shard(record, step.changes.has(ChangeKind::clipping)))
    return {*failure};
  if (Comparisons replicas = judge_replicas<Stage::grad_norm>(step); !replicas.empty())
    return replicas;

  const std::optional<double>& norm = record.summary.grad_norm;
  if (!norm && comparisons.empty())
    return lacking(Stage::grad_norm, "norm",
                   "the trainer logged no norm; its clipping is judged with the update");
  if (!norm) return comparisons;
  if (record.sample) return {compare_sampled_norm(*record.sample, record.gradient, *norm)};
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
  if (subject_.inferred || !record.observed.unstepped.empty()) coverage_.see_update(record);

  Comparisons comparisons = compare_applied_gradient(step);
  if (all_pass(comparisons))
    std::ranges::move(compare_update(step), std::back_inserter(comparisons));
  if (record.sample) weigh_as_whole(*record.sample, step.weights, comparisons);
  return comparisons;
}

Comparisons Judge::compare_applied_gradient(const Step& step) {
  const StepRecord& record = step.record;
  if (record.observed.clippings.empty() && record.observed.applied_gradient.empty()) return {};
  const Observed& observed = record.observed;
  const std::vector<double> counts = counts_in(record);
  const Changes changes = changes_after_clipping_.read(
      observed.changes, true, record.gradient, counts,
      record.sample ? std::optional(record.sample->norms.front().exact) : std::nullopt);
  if (changes.has(ChangeKind::unscaling)) return {};
  Comparison comparison = compare_clipped(record.applied_gradient(), replay_clippings(record));
  if (comparison.passes()) return {comparison};
  comparison.cause = Cause::wrong_clipping;
  if (observed.applied_gradient.empty()) {
    comparison.hint = "the gradient was not clipped";
    return {comparison};
  }

  comparison.hint = "after clipping, the trainer's own code " + changes.description();
  // A threshold that was declared, and not seen in a call, must be the one that is used.
  const bool declared = std::ranges::any_of(
      observed.clippings, [](const Clipping& each) { return !each.norm && !each.max_value; });
  if (changes.is_constant() || declared) return {comparison};
  if (changes.has(ChangeKind::other) || changes.has(ChangeKind::unseen)) {
    if (!subject_.inferred) return {comparison};
    if (changes.has(ChangeKind::unseen))
      return lacking(Stage::update, "", comparison.hint + "; leave that out to decide");
    coverage_.use({.optimizer = Oracle::own});
  }
  notices_.insert(comparison.hint);
  return {};
}

// By our definition where there is one, and else as it is written.
Comparisons Judge::compare_update(const Step& step) {
  const StepRecord& record = step.record;
  const int64_t number = progress_.updates + 1;
  if (!first_rate_) first_rate_ = record.summary.lr;
  const UpdateCheck before = update_check_;
  Comparisons comparisons = find_hidden_setting(before, record, step.weights, number, *first_rate_);
  if (!comparisons.empty()) {
    coverage_.use({.optimizer = Oracle::reference});
    return comparisons;
  }
  if (subject_.knows_optimizer)
    comparisons = update_check_.compare_update(record, step.weights, number);

  const auto is_guessed = [&](const std::string& name) {
    return record.group_of(name, subject_.optimizer).guessed;
  };
  const auto may_be_meant = [&](const Comparison& each) {
    return each.passes() || is_guessed(each.tensor);
  };
  bool is_another_algorithm = false;
  if (!all_pass(comparisons)) {
    const WrongUpdate wrong{before, record, step.weights, number, comparisons, *first_rate_};
    const std::optional<WrongSetting> setting = wrong_setting(wrong);
    is_another_algorithm = !setting && std::ranges::all_of(comparisons, may_be_meant);
    if (!is_another_algorithm) {
      add_hint(comparisons, setting ? setting->hint : update_hint(wrong),
               setting ? std::optional(setting->cause) : std::nullopt);
      coverage_.use({.optimizer = Oracle::reference});
      return comparisons;
    }
    std::erase_if(comparisons, [&](const Comparison& each) { return is_guessed(each.tensor); });
  }

  TensorMap undefined = step.weights;
  std::erase_if(undefined, [&](const auto& each) {
    if (!record.groups.empty() && !record.groups.contains(each.first)) return true;
    return subject_.knows_optimizer && !record.group_of(each.first, subject_.optimizer).unknown &&
           !(is_another_algorithm && is_guessed(each.first));
  });
  if (!comparisons.empty()) coverage_.use({.optimizer = Oracle::reference});
  std::ranges::move(compare_as_written(step, undefined), std::back_inserter(comparisons));
  return comparisons;
}

Comparisons Judge::compare_as_written(const Step& step, const TensorMap& weights) {
  if (weights.empty()) return {};
  const StepRecord& record = step.record;
  const auto is_replayed = [&](const auto& each) {
    return record.plain_updates[0].tensors.contains(each.first);
  };
  if (record.plain_updates.empty() || !std::ranges::all_of(weights, is_replayed)) {
    const std::string& reason = record.observed.update_undecided;
    return lacking(Stage::update, "",
                   (reason.empty() ? "the optimizer is not known, and the trace has no replay of it"
                                   : reason) +
                       "; to check the rest, use --require gradient");
  }
  coverage_.use({.optimizer = Oracle::own});
  return compare_replayed_update(subject_, record, weights, *step.plain);
}

}  // namespace twinstep
