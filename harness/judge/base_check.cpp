#include "harness/judge/base_check.h"

#include "harness/judge/hints/gradient_hints.h"
#include "harness/judge/noise/allowance.h"
#include "harness/judge/stages/exact.h"
#include "harness/judge/stages/examples.h"
#include "harness/judge/stages/replayed_update.h"
#include "reference/optimizers/optimizer.h"

#include <ATen/ops/zeros.h>
#include <fmt/ranges.h>

#include <ranges>

namespace twinstep {

std::string how_runs_differ(const BaseStep& base, const Subject& subject) {
  constexpr const char* kRemedy = "seed every generator that the scripts draw from";
  const BaseRun& truth = base.runs[0];
  for (const BaseRun& run : base.runs | std::views::drop(1)) {
    if (!compare_examples({"", run.examples}, {"", truth.examples}, subject.precision)
             .comparison.passes())
      return fmt::format("base sees other data in each run; {}", kRemedy);
    // Targets and other inputs show only in the loss. Rounding leaves fp32 half of its digits.
    if (subject.is_narrow() || !run.backward_loss || !truth.backward_loss) continue;
    const double most =
        std::sqrt(chain_roundoff(at::kFloat)) * (1 + std::abs(*truth.backward_loss));
    if (std::abs(*run.backward_loss - *truth.backward_loss) > most) {
      return fmt::format(
          "from the same weights, base's loss is {:.5g} in one run and {:.5g} in another; {}",
          *truth.backward_loss, *run.backward_loss, kRemedy);
    }
  }
  return "";
}

std::string settings_hint(const ScriptAccount& found, const ScriptAccount& expected,
                          const std::string& tensor, const char* whose) {
  if (!found.settings.contains(tensor) || !expected.settings.contains(tensor)) return "";
  std::vector<std::string> findings;
  const Json& theirs = expected.settings.at(tensor);
  const auto shown = [](const Json& value) {
    return value.is_number_float() ? fmt::format("{:.15g}", value.get<double>()) : to_text(value);
  };
  for (const auto& [key, value] : found.settings.at(tensor).items()) {
    if (key == "update" || !theirs.contains(key) || theirs[key] == value) continue;
    findings.push_back(fmt::format("its {} is {}, and {} {}", key == "name" ? "optimizer" : key,
                                   shown(value), whose, shown(theirs[key])));
  }
  return fmt::format("{}", fmt::join(findings, "; "));
}

Comparisons BaseCheck::compare_start(const TensorMap& earlier) const {
  const TensorMap& truth = base_.runs[0].weights;
  Comparisons all;
  if (truth.empty()) all = {compare_exactly(Stage::start, "weights", weights_, earlier)};
  // The later runs are nudged, and so would hide a small change.
  const TensorMap& noisy = base_.runs[1].weights.empty() ? earlier : base_.runs[1].weights;
  for (const auto& [name, expected] : truth) {
    const at::Tensor& found = weights_.at(name);
    const double floor = chain_roundoff(found.scalar_type()) * reference::l2_norm(expected);
    all.push_back({.stage = Stage::start,
                   .tensor = name,
                   .quantity = "weights",
                   .error = distance(found, expected),
                   .allowed = kNoiseMultiple * distance(noisy.at(name), expected) + floor});
  }
  all = where_truth_is_finite(std::move(all));
  add_hint(all, truth.empty() ? "head changes it between the optimizer's steps, and base does not"
                              : "between the optimizer's steps, base changes it in another way");
  return all;
}

std::optional<Comparison> BaseCheck::compare_loss() const {
  const bool logged = record_.observed.loss && base_.runs[0].logged_loss;
  const auto kind = logged ? &BaseRun::logged_loss : &BaseRun::backward_loss;
  const auto found = logged ? record_.observed.loss : record_.observed.account.backward_loss;
  const std::optional<double> truth = base_.runs[0].*kind;
  if (!found || !truth || !std::isfinite(*truth)) return std::nullopt;
  double noise = 0;
  for (const BaseRun& run : base_.runs)
    noise = std::max(noise, std::abs((run.*kind).value_or(*truth) - *truth));
  const double floor = 2 * record_.observed.loss_rounding + chain_roundoff(at::kFloat) +
                       chain_roundoff(dtype_of(subject_.precision)) * std::abs(*truth);
  Comparison comparison{.stage = Stage::loss,
                        .quantity = logged ? "logged loss" : "loss",
                        .error = std::abs(*found - *truth),
                        .allowed = kNoiseMultiple * noise + floor};
  if (!comparison.passes()) {
    comparison.hint =
        fmt::format("the {} is {:.7g}, and base's {:.7g}", comparison.quantity, *found, *truth);
  }
  return comparison;
}

std::vector<PlainRun> BaseCheck::runs_of(TensorMap BaseRun::* kind) const {
  std::vector<PlainRun> runs;
  runs.reserve(base_.runs.size());
  for (const BaseRun& run : base_.runs) runs.push_back({at::zeros({1}, at::kDouble), run.*kind});
  return runs;
}

Comparisons BaseCheck::compare(const TensorMap& found, TensorMap BaseRun::* kind) const {
  StoredReplayer replayer(runs_of(kind));
  // While it is another optimizer's turn, a tensor's gradient may be only waste.
  GradientCheck check(subject_, replayer, record_.observed.unstepped);
  Comparisons comparisons = check.compare_gradient(found);
  if (!all_pass(comparisons)) add_gradient_hint(check, record_, found, comparisons);
  return comparisons;
}

// A script that clips by its own code shows its gradient only before that code, and one that
// divides by a count only after it. So if the optimizers get the same, each side may be taken at
// either point.
const Comparisons& BaseCheck::compare_gradient() {
  if (gradient_) return *gradient_;
  const TensorMap raw = with_cut_factors(record_.observed.raw_gradient, head_changes_);
  const bool head_clips = head_changes_.has(ChangeKind::clipping) && !raw.empty();
  const bool base_clips = base_changes_.has(ChangeKind::clipping);
  const auto compare_at = [&](bool head_raw, bool base_raw) {
    return compare(head_raw ? raw : record_.gradient,
                   base_raw ? &BaseRun::raw_gradient : &BaseRun::gradient);
  };
  gradient_ = compare_at(head_clips, base_clips);
  for (const auto& [head_raw, base_raw] :
       {std::pair{false, false}, {true, false}, {false, true}, {true, true}}) {
    if (all_pass(*gradient_) || !all_pass(compare_clipped())) break;
    // Two gradients that are clipped to the same norm would hide any factor between them.
    if ((head_clips && base_clips) || (head_raw == head_clips && base_raw == base_clips)) continue;
    if ((head_raw && (head_changes_.is_constant() || raw.empty())) ||
        (base_raw && base_changes_.is_constant()))
      continue;
    if (Comparisons other = compare_at(head_raw, base_raw); all_pass(other)) gradient_ = other;
  }
  if (head_changes_.is_constant() && !head_changes_.factors.empty())
    add_hint(*gradient_, "after backward, head's own code " + head_changes_.description());
  return *gradient_;
}

std::string BaseCheck::gradient_excuse() {
  if (!base_.gradient_excuse.empty() || all_pass(compare_gradient())) return base_.gradient_excuse;
  const auto may_divide = [](const Changes& changes) {
    return changes.has(ChangeKind::clipping) && changes.may_divide;
  };
  const bool head = may_divide(head_changes_);
  const bool base = may_divide(base_changes_);
  if ((!head && !base) || !all_pass(compare_clipped())) return "";
  return fmt::format(
      "they differ only before clipping, and {}'s own code may scale the gradient before it clips "
      "it; clip with torch.nn.utils to decide",
      head ? "head" : "base");
}

bool BaseCheck::clips() const {
  return !record_.observed.clippings.empty() || !base_.clip_thresholds.empty() ||
         head_changes_.has(ChangeKind::clipping) || base_changes_.has(ChangeKind::clipping);
}

Comparisons BaseCheck::compare_clipped() const {
  const BaseRun& truth = base_.runs[0];
  if (head_changes_.kinds.empty() && base_changes_.kinds.empty() &&
      record_.observed.applied_gradient.empty() &&
      distance(truth.applied_gradient, truth.gradient) == 0)
    return {};
  const Comparisons all = compare(record_.applied_gradient(), &BaseRun::applied_gradient);
  Comparison worst = *worst_of(all);
  worst.stage = clips() ? Stage::update : Stage::gradient;
  worst.quantity = clips() ? "clipping" : "values after backward";
  worst.size = 0;
  if (!worst.passes()) {
    worst.cause = clips() ? Cause::wrong_clipping : Cause::scaled_after_backward;
    worst.hint = fmt::format(
        "the gradients differ once they are {}: the optimizer gets one of norm {:.6g}, and base's "
        "one of {:.6g}",
        clips() ? "clipped" : "changed after backward",
        reference::global_norm(record_.applied_gradient()),
        reference::global_norm(truth.applied_gradient));
  }
  return {worst};
}

Comparisons BaseCheck::compare_update() const {
  StoredReplayer replayer({}, runs_of(&BaseRun::change));
  Comparisons all = compare_replayed_update(subject_, record_, weights_, replayer);
  for (Comparison& each : all) {
    if (each.passes()) continue;
    const std::string settings =
        settings_hint(record_.observed.account, base_.account, each.tensor, "base's");
    if (settings.empty()) continue;
    each.hint += "; " + settings;
    each.cause = Cause::wrong_setting;
  }
  return all;
}

}  // namespace twinstep
