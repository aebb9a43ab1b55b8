#include "harness/judge/stages/changes.h"

#include "harness/judge/noise/allowance.h"
#include "reference/optimizers/optimizer.h"

#include <ATen/TensorOperators.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace twinstep {
namespace {

double factor_of(const std::map<std::string, double>& factors, const std::string& tensor) {
  return factors.contains(tensor) ? factors.at(tensor) : 1;
}

}  // namespace

double Changes::common_factor(const std::vector<std::string>& tensors) const {
  std::map<double, int64_t> votes{{1, 0}};
  for (const std::string& name : tensors) ++votes[factor_of(factors, name)];
  const auto rank = [](const auto& vote) { return std::pair{vote.second, vote.first == 1}; };
  return std::ranges::max_element(votes, {}, rank)->first;
}

std::string Changes::description() const {
  if (open_cut) {
    const std::vector<std::string>& names = open_cut->parameters;
    return fmt::format("reads a norm, and then multiplies the gradient{} by {:.6g}",
                       names.size() == 1 ? " of " + names[0] : "", open_cut->factor);
  }
  if (has(ChangeKind::unseen)) return "changes the gradient in a way that no operator explains";
  if (has(ChangeKind::other)) return "changes the gradient by more than a factor or a limit";
  if (has(ChangeKind::clipping)) return "clips the gradient";
  if (factors.empty()) return "leaves the gradient as it is";
  const auto& [name, factor] = *factors.begin();
  return fmt::format("multiplies the gradient{} by {:.6g}",
                     factors.size() == 1 ? " of " + name : "", factor);
}

bool ChangeReader::Cut::repeats(const Cut& earlier) const {
  const auto differ = [&](double a, double b) { return std::abs(a - b) > roundoff * a; };
  return factor == earlier.factor && differ(whole_norm, earlier.whole_norm) &&
         differ(own_norm, earlier.own_norm);
}

Changes ChangeReader::read(const std::vector<GradientChange>& changes, bool after_clipping,
                           const TensorMap& gradient, const std::vector<double>& counts,
                           std::optional<double> whole_norm) {
  const double roundoff = chain_roundoff(at::kFloat);
  Changes found;
  decltype(cuts_) cuts;
  std::set<std::string> clipped;
  for (const GradientChange& change : changes) {
    if (change.after_clipping != after_clipping || change.parameters.empty()) continue;
    ChangeKind kind = change.kind;
    if (kind == ChangeKind::cut) {
      if (!whole_norm) whole_norm = reference::global_norm(gradient);
      const std::string& first = change.parameters[0];
      Cut& cut = cuts[first].emplace_back(Cut{change.factor, *whole_norm, 0, roundoff});
      for (const std::string& name : change.parameters) {
        if (!gradient.contains(name)) continue;
        cut.own_norm = std::hypot(cut.own_norm, reference::l2_norm(gradient.at(name)));
        // In 16 bits each tensor's norm is rounded, and then the norm of those, in both steps.
        cut.roundoff = std::max(cut.roundoff, 4 * unit_roundoff(gradient.at(name).scalar_type()));
      }
      const bool repeats = std::ranges::any_of(
          cuts_[first], [&](const Cut& earlier) { return cut.repeats(earlier); });
      const bool divides = std::ranges::any_of(
          counts, [&](double count) { return std::abs(change.factor * count - 1) <= roundoff; });
      const bool shrinks = change.factor > 0 && change.factor < 1;
      kind = repeats || divides ? ChangeKind::constant
             : shrinks          ? ChangeKind::clipping
                                : ChangeKind::unseen;
      if (kind == ChangeKind::unseen) found.open_cut = change;
      // Of two such factors on one tensor, one may be a divisor that we cannot count.
      if (kind == ChangeKind::clipping && !clipped.insert(first).second) found.may_divide = true;
    }
    found.kinds.insert(kind);
    found.may_divide = found.may_divide || change.may_divide;
    for (const std::string& name : change.parameters) {
      if (kind != ChangeKind::constant) break;
      found.factors.try_emplace(name, 1).first->second *= change.factor;
      if (change.kind == ChangeKind::cut)
        found.cut_factors.try_emplace(name, 1).first->second *= change.factor;
    }
  }
  cuts.merge(cuts_);  // those of a model that sat this step out
  cuts_ = std::move(cuts);
  return found;
}

TensorMap with_cut_factors(TensorMap raw, const Changes& changes) {
  for (const auto& [name, factor] : changes.cut_factors) raw[name] = raw.at(name) * factor;
  return raw;
}

Comparisons compare_factors(const Changes& changes, const TensorMap& gradient,
                            const std::vector<std::string>& tensors) {
  const double common = changes.common_factor(tensors);
  Comparisons all;
  for (const std::string& name : tensors) {
    const double times = factor_of(changes.factors, name) / common;
    if (std::abs(times - 1) <= chain_roundoff(at::kFloat) ||
        reference::l2_norm(gradient.at(name)) == 0)
      continue;
    all.push_back({.stage = Stage::gradient,
                   .tensor = name,
                   .quantity = "factor after backward",
                   .error = std::abs(times - 1),
                   .allowed = chain_roundoff(at::kFloat),
                   .hint = fmt::format("it gets {:.7g} times the others' factor", times),
                   .cause = Cause::scaled_after_backward});
  }
  return all.empty() ? all : Comparisons{*worst_of(all)};
}

std::optional<Comparison> find_clipping_before_unscaling(const StepRecord& record) {
  const std::vector<GradientChange>& changes = record.observed.changes;
  const auto late = std::ranges::find(changes, ChangeKind::unscaling, &GradientChange::kind);
  if (late == changes.end()) return std::nullopt;
  // A threshold that was multiplied by the loss scale is nearer to that than to 1.
  const auto lacks_scale = [&](const Clipping& clipping) {
    return clipping.max_value.value_or(clipping.max_norm) < std::sqrt(record.loss_scale);
  };
  const TensorMap& raw = record.observed.raw_gradient;
  const double before = reference::global_norm(raw.empty() ? record.gradient : raw);
  const double after =
      reference::global_norm(late->after_clipping ? record.applied_gradient() : record.gradient);
  // Code of the script's own shows no threshold, only how much it has cut.
  const bool cuts_too_much = late->after_clipping
                                 ? std::ranges::any_of(record.observed.clippings, lacks_scale)
                                 : after * std::sqrt(record.loss_scale) < before;
  const Comparison failure{
      .stage = Stage::update,
      .quantity = "clipping",
      .error = before - after,
      .allowed = kNoiseMultiple * chain_roundoff(at::kFloat) * before,
      .hint = fmt::format("the gradient is clipped while it still has the loss scale of {:g}, so "
                          "its norm goes from {:.4g} to {:.4g}",
                          record.loss_scale, before, after),
      .cause = Cause::clipped_before_unscaling};
  return cuts_too_much && !failure.passes() ? std::optional(failure) : std::nullopt;
}

}  // namespace twinstep
