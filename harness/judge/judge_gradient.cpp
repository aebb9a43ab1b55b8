// The stages `loss` and `gradient`.

#include "harness/judge/hints/gradient_hints.h"
#include "harness/judge/judge.h"
#include "harness/judge/stages/exact.h"
#include "harness/judge/stages/sum_check.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/promote_types.h>
#include <fmt/format.h>

namespace twinstep {
namespace {

// The hint for a wrong loss, where that is true.
std::string gradient_passes(const Comparisons& gradient, const Observed& observed) {
  return observed.unexplained.empty() && vouch_for_gradient(gradient) ? "the gradient passes" : "";
}

// Those that an optimizer is about to step.
std::vector<std::string> stepped_tensors(const StepRecord& record) {
  std::vector<std::string> names;
  for (const auto& [name, gradient] : record.gradient) {
    const Observed& observed = record.observed;
    if (!observed.unstepped.contains(name) && !observed.without_gradient.contains(name))
      names.push_back(name);
  }
  return names;
}

}  // namespace

Comparisons Judge::judge_loss(Step& step) {
  if (step.record.sample) return {};  // which has it judged with the gradient
  const std::vector<PlainRun>& plain_runs = step.record.plain_runs;
  const Observed& observed = step.record.observed;
  const bool by_reference =
      subject_.knows_model && !step.documents.empty() && observed.undecided.empty();
  if (plain_runs.empty() && !by_reference) {
    if (step.outcome != Outcome::updated) return {};
    return lacking(Stage::loss, "documents", observed.undecided);
  }
  if (plain_runs.empty()) {
    TensorMap weights = step.weights;
    weights.insert(frozen_.begin(), frozen_.end());
    step.reference.emplace(subject_, std::move(weights), step.documents,
                           script_ ? progress_.loss_scale : step.record.loss_scale);
  }
  GradientCheck& check = step.check.emplace(
      subject_, step.reference ? *step.reference : *step.plain, observed.unexplained);
  if (step.outcome != Outcome::updated) return {};
  coverage_.use({.model = plain_runs.empty() ? Oracle::reference : observed.model,
                 .objective = observed.objective});

  const std::optional<double>& loss = step.record.summary.loss;
  if (!observed.undecided.empty()) return lacking(Stage::loss, "loss", observed.undecided);
  if (observed.objective == Oracle::own) return lacking(Stage::loss, "", "it is taken as written");
  if (!loss) return observed.loss ? Comparisons{} : lacking(Stage::loss, "loss");
  Comparisons comparisons = check.compare_loss(*loss);
  // A gradient tells more of the cause than one number can.
  if (!all_pass(comparisons) &&
      !find_unusable(Stage::gradient, "", parameters_, step.record.gradient)) {
    const Comparisons gradient = compare_gradient(check, step.record, step.record.gradient);
    if (!all_pass(gradient))
      add_hint(comparisons, worst_of(gradient)->hint, worst_of(gradient)->cause);
    add_hint(comparisons, gradient_passes(gradient, observed));
  }
  return comparisons;
}

std::optional<Comparison> Judge::find_unusable_gradient(const StepRecord& record) const {
  for (const TensorMap* gradient :
       {&record.gradient, &record.observed.raw_gradient, &record.observed.applied_gradient}) {
    if (gradient != &record.gradient && gradient->empty()) continue;
    if (auto failure = find_unusable(Stage::gradient, "values", parameters_, *gradient))
      return failure;
  }
  return std::nullopt;
}

Comparisons Judge::judge_gradient(Step& step) {
  if (step.outcome != Outcome::updated) return {};
  if (step.record.sample) return judge_sampled_gradient(step, *step.record.sample);
  const StepRecord& record = step.record;
  const Observed& observed = record.observed;
  if (auto failure = find_unusable_gradient(record)) return {*failure};
  if (!step.check) {
    return lacking(Stage::gradient, "documents",
                   observed.undecided.empty()
                       ? "the trace has no documents for a known model, and no plain runs"
                       : observed.undecided);
  }
  if (!observed.undecided.empty()) coverage_.leave_undecided(Stage::gradient, observed.undecided);
  for (const std::string& name : observed.unexplained) {
    coverage_.leave_out(name, reference::l2_norm(record.gradient.at(name)));
  }

  double share = 1;
  Comparisons comparisons = compare_changed(step, *step.check, share);
  if (!all_pass(comparisons)) return comparisons;
  warnings_.see_gradient(record.gradient, step.check->truth(), subject_.precision);
  return with_loss(record, *step.check, share, std::move(comparisons));
}

Comparisons Judge::with_loss(const StepRecord& record, GradientCheck& check, double share,
                             Comparisons comparisons) {
  const Observed& observed = record.observed;
  if (!observed.loss || record.summary.loss || !observed.undecided.empty()) return comparisons;
  if (share != 1) {
    lacking(Stage::loss, "", "it is a multiple of the mean, which a log may or may not show");
    return comparisons;
  }
  Comparisons loss = check.compare_loss(*observed.loss, observed.loss_rounding);
  add_hint(loss, gradient_passes(comparisons, observed));
  comparisons.insert(comparisons.begin(), loss.begin(), loss.end());
  return comparisons;
}

// A constant that the trainer's own code applies after backward is a part of the gradient, as a
// division by the targets is. Clipping, and any other change, is no part of it.
Comparisons Judge::compare_changed(Step& step, GradientCheck& check, double& share) {
  const StepRecord& record = step.record;
  const Changes& changes = step.changes;
  const std::string action = "after backward, the trainer's own code " + changes.description();
  const bool allowed =
      subject_.inferred || !(changes.has(ChangeKind::other) || changes.has(ChangeKind::unseen));
  if (changes.is_constant() || !allowed || record.observed.raw_gradient.empty()) {
    Comparisons comparisons = compare_weighed(step, check, record.gradient, share);
    const bool is_told =
        !all_pass(comparisons) && most_telling(comparisons)->cause == Cause::scaled_after_backward;
    if (!changes.kinds.empty() && !is_told) add_hint(comparisons, action);
    return comparisons;
  }

  Comparisons raw =
      compare_weighed(step, check, with_cut_factors(record.observed.raw_gradient, changes), share);
  if (!all_pass(raw) || changes.has(ChangeKind::unseen)) {
    // The change may hold the divisor, or be too small to matter.
    Comparisons changed = compare_gradient(check, record, record.gradient);
    if (all_pass(changed) && record.observed.objective != Oracle::own) return changed;
  }
  if (!all_pass(raw) && changes.may_divide && subject_.inferred) {
    return lacking(Stage::gradient, "",
                   action + ", and may have scaled it first; clip with torch.nn.utils to decide");
  }
  if (!changes.has(ChangeKind::unseen)) {
    notices_.insert(action);
    if (changes.has(ChangeKind::other)) coverage_.use({.optimizer = Oracle::own});
  } else if (!find_clipping_by_shard(record, false)) {  // which the next stage reports
    coverage_.leave_undecided(Stage::gradient, action + "; leave that out to decide");
  }
  return raw;
}

Comparisons Judge::compare_weighed(Step& step, GradientCheck& check, const TensorMap& found,
                                   double& share) {
  const StepRecord& record = step.record;
  const Observed& observed = record.observed;
  const std::vector<std::string> stepped = stepped_tensors(record);
  const double factor = step.changes.common_factor(stepped);
  TensorMap gradient = found;
  for (const std::string& name : observed.unstepped) gradient[name] = gradient.at(name) * factor;

  // Where the script reduces over the ranks itself, the numbers tell a sum from a mean.
  const double scale = check.scale_of(gradient);
  const auto ranks = static_cast<double>(record.ranks.value_or(1));
  const double if_averaged = TermWeights({}).judge(record, factor, 1).total;
  const bool summed = !observed.averaged && scale > std::sqrt(ranks) * if_averaged;
  const Weighing weighing = term_weights_.judge(record, factor, summed ? ranks : 1);
  // A library may apply a factor out of sight, which then shows in a gradient that we can define.
  const bool hidden = observed.objective != Oracle::own &&
                      std::abs(scale / weighing.total - 1) > 2 * check.scale_doubt();
  share = hidden && std::abs(scale - 1) < std::abs(scale / weighing.share - 1) ? 1 : weighing.share;

  Comparisons comparisons = compare_gradient(check, record, gradient, share);
  if (all_pass(comparisons) && observed.layout.ways.empty())
    std::ranges::move(compare_factors(step.changes, gradient, stepped),
                      std::back_inserter(comparisons));
  for (const Comparison& each : weighing.accepted) note_accepted(each);
  for (Comparison& each : comparisons) {  // the operators tell more than the numbers
    if (weighing.fault && each.cause != Cause::no_gradient) each.cause.reset();
  }
  if (const auto& fault = weighing.fault; fault && weighing.is_in_truth) {
    add_hint(comparisons, "", fault->cause);
    comparisons.push_back(*fault);
  } else if (fault && !all_pass(comparisons)) {
    const bool has_hint = !most_telling(comparisons)->hint.empty();
    add_hint(comparisons, has_hint && fault->cause <= Cause::divided_twice ? "" : fault->hint,
             fault->cause);
  }
  if (share == weighing.share) notices_.insert(weighing.notices.begin(), weighing.notices.end());
  for (const Warning& warning : weighing.warnings) warnings_.add(warning);
  return comparisons;
}

// `share` is the multiple of the truth that the gradient should be.
Comparisons Judge::compare_gradient(GradientCheck& check, const StepRecord& record,
                                    const TensorMap& found, double share) {
  TensorMap gradient = found;
  for (auto& [name, tensor] : gradient) {
    if (share != 1) tensor = tensor.to(at::promote_types(tensor.scalar_type(), at::kFloat)) / share;
  }
  Comparisons comparisons = check.compare_gradient(gradient);
  if (!all_pass(comparisons)) add_gradient_hint(check, record, gradient, comparisons);
  if (!all_pass(comparisons) || !check.subject().is_narrow()) return comparisons;

  SumEvidence summing = record.summing;
  for (LossWeight& each : summing.weights) each.weight /= summing.sum.empty() ? share : 1;
  SumFindings sum = compare_with_sum(gradient, summing);
  // A factor that the whole would have shown has been undone somewhere out of sight.
  if (std::abs(sum.factor - 1) > 2 * check.scale_doubt() + sum.doubt) return comparisons;
  if (!all_pass(sum.comparisons) && sum.comparisons.back().quantity == kCommonWeight)
    add_hint(sum.comparisons, factor_hint(check, record, sum.factor, sum.doubt),
             Cause::wrong_scale);
  std::ranges::move(sum.comparisons, std::back_inserter(comparisons));
  return comparisons;
}

}  // namespace twinstep
