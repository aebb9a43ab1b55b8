// The stages `loss` and `gradient`.

#include "harness/judge/hints/gradient_hints.h"
#include "harness/judge/judge.h"
#include "harness/judge/stages/clipping.h"
#include "harness/judge/stages/exact.h"
#include "harness/judge/stages/sum_check.h"

#include <fmt/format.h>

namespace twinstep {
namespace {

// The hint for a wrong loss, where that is true.
std::string gradient_passes(const Comparisons& gradient, const Observed& observed) {
  return observed.unexplained.empty() && vouch_for_gradient(gradient) ? "the gradient passes" : "";
}

}  // namespace

Comparisons Judge::judge_loss(Step& step) {
  const std::vector<PlainRun>& plain_runs = step.record.plain_runs;
  const Observed& observed = step.record.observed;
  const bool by_reference =
      subject_.knows_model && !step.documents.empty() && observed.undecided.empty();
  if (plain_runs.empty() && !by_reference) {
    if (step.outcome != Outcome::updated) return {};
    return lacking(Stage::loss, "documents", observed.undecided);
  }
  TensorMap weights = step.weights;
  weights.insert(frozen_.begin(), frozen_.end());
  step.reference.emplace(subject_, std::move(weights), step.documents,
                         script_ ? progress_.loss_scale : step.record.loss_scale, plain_runs);
  step.reference->leave_out(observed.unexplained);
  if (step.outcome != Outcome::updated) return {};
  coverage_.use({.model = plain_runs.empty() ? Oracle::reference : observed.model,
                 .objective = observed.objective});

  const std::optional<double>& loss = step.record.summary.loss;
  if (!observed.undecided.empty()) return lacking(Stage::loss, "loss", observed.undecided);
  if (!loss) return observed.loss ? Comparisons{} : lacking(Stage::loss, "loss");
  Comparisons comparisons = step.reference->compare_loss(*loss);
  // A gradient tells more of the cause than one number can.
  if (!all_pass(comparisons) &&
      !find_unusable(Stage::gradient, "", parameters_, step.record.gradient)) {
    const Comparisons gradient = compare_gradient(*step.reference, step, step.record.gradient);
    if (!all_pass(gradient)) add_hint(comparisons, worst_of(gradient)->hint);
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
  const StepRecord& record = step.record;
  const Observed& observed = record.observed;
  if (auto failure = find_unusable_gradient(record)) return {*failure};
  if (!step.reference) {
    return lacking(Stage::gradient, "documents",
                   observed.undecided.empty()
                       ? "the trace has no documents for a known model, and no plain runs"
                       : observed.undecided);
  }
  if (!observed.undecided.empty()) coverage_.leave_undecided(Stage::gradient, observed.undecided);
  for (const std::string& name : observed.unexplained) {
    coverage_.leave_out(name, reference::l2_norm(record.gradient.at(name)));
  }

  Comparisons comparisons = observed.raw_gradient.empty()
                                ? compare_gradient(*step.reference, step, record.gradient)
                                : compare_edited_gradient(*step.reference, step);
  if (!all_pass(comparisons)) return comparisons;
  warnings_.see_gradient(record.gradient, step.reference->truth(), subject_.precision);
  if (observed.loss && !record.summary.loss && observed.undecided.empty()) {
    Comparisons loss = step.reference->compare_loss(*observed.loss, observed.loss_rounding);
    add_hint(loss, gradient_passes(comparisons, observed));
    comparisons.insert(comparisons.begin(), loss.begin(), loss.end());
  }
  return comparisons;
}

Comparisons Judge::compare_gradient(GradientCheck& check, const Step& step,
                                    const TensorMap& gradient) {
  Comparisons comparisons = check.compare_gradient(gradient);
  if (!all_pass(comparisons))
    add_hint(comparisons, gradient_hint(check, step.record, gradient, comparisons));
  if (!all_pass(comparisons) || !check.subject().is_narrow()) return comparisons;

  SumFindings sum = compare_with_sum(gradient, step.record.summing);
  // A factor that the whole would have shown has been undone somewhere out of sight.
  if (std::abs(sum.factor - 1) > 2 * check.scale_doubt() + sum.doubt) return comparisons;
  if (!all_pass(sum.comparisons) && sum.comparisons.back().quantity == kCommonWeight)
    add_hint(sum.comparisons, factor_hint(check, step.record, sum.factor, sum.doubt));
  std::ranges::move(sum.comparisons, std::back_inserter(comparisons));
  return comparisons;
}

// The trainer's own code changed the gradient after backward. That may complete it, as a division
// by the targets does; or clip it; or spoil it.
Comparisons Judge::compare_edited_gradient(GradientCheck& check, const Step& step) {
  const StepRecord& record = step.record;
  const Observed& observed = record.observed;
  // Without a known loss, all that can be judged is what backward made.
  if (!observed.undecided.empty()) return compare_gradient(check, step, observed.raw_gradient);
  if (all_pass(check.compare_gradient(record.gradient))) {
    Comparisons edited = compare_gradient(check, step, record.gradient);
    if (all_pass(edited)) return edited;
  }
  if (find_clipping_by_shard(record, step.weights))  // which the next stage reports
    return compare_gradient(check, step, observed.raw_gradient);

  const Edit edit =
      edits_after_backward_.classify(observed.raw_gradient, record.gradient, step.weights);
  const std::string action = "after backward, the trainer's own code " + edit.description;
  if (edit.kind == EditKind::constant || (edit.kind == EditKind::other && !subject_.inferred)) {
    Comparisons edited = compare_gradient(check, step, record.gradient);
    add_hint(edited, action);
    return edited;
  }
  Comparisons raw = compare_gradient(check, step, observed.raw_gradient);
  if (!all_pass(raw) && observed.edits > 1 && subject_.inferred) {
    return lacking(Stage::gradient, "",
                   action + ", and may have scaled it first; clip with torch.nn.utils to decide");
  }
  if (edit.kind == EditKind::clipping) {
    notices_.insert(action);
  } else {
    coverage_.leave_undecided(Stage::gradient, action + "; leave that out to decide");
  }
  return raw;
}

}  // namespace twinstep
