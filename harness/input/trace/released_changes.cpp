#include "harness/input/trace/released_changes.h"

#include "harness/judge/noise/allowance.h"
#include "harness/judge/stages/clipping.h"
#include "reference/optimizers/optimizer.h"

#include <ATen/TensorOperators.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace twinstep {
namespace {

constexpr double kLeastWeightNorm = 1e-3;  // of adaptive clipping, in its paper and in timm

// The number of that many significant digits which `value` is, within a relative `doubt`.
std::optional<double> as_round(double value, int digits, double doubt) {
  const double round = std::strtod(fmt::format("{:.{}g}", value, digits).c_str(), nullptr);
  return std::abs(round - value) <= doubt * std::abs(value) ? std::optional(round) : std::nullopt;
}

// A threshold is chosen by a person and so is round, while the factor that it leads to is not.
class EditClassifier {
 public:
  EditClassifier(const TensorMap& before, const TensorMap& after, const TensorMap& weights)
      : before_(before), after_(after), weights_(weights) {
    for (const auto& [name, old] : before) {
      const at::Tensor& now = after.at(name);
      doubt_ = std::max({doubt_, 2 * chain_roundoff(now.scalar_type()), narrow_norm_error(old)});
      if (distance(old, now) <= chain_roundoff(at::kFloat) * reference::l2_norm(old)) continue;
      changed_.push_back(name);
    }
  }

  std::vector<GradientChange> classify() const {
    if (changed_.empty()) return {};
    if (value_limit()) return {{ChangeKind::clipping, changed_}};
    const std::vector<Group> groups = groups_by_factor();
    // With more digits, or in 16 bits, a number is too often round by chance.
    const bool sharp = doubt_ < 1e-3;
    const bool clips = is_norm_clipping(groups, 1);
    if (has_round_factors(groups) && !clips) {
      std::vector<GradientChange> constants;
      constants.reserve(groups.size());
      for (const Group& group : groups)
        constants.push_back({ChangeKind::constant, group.names, group.factor});
      // A gradient of zero shows no factor, and is taken to have had the usual one.
      const auto count = [](const GradientChange& each) { return each.parameters.size(); };
      GradientChange& usual = *std::ranges::max_element(constants, {}, count);
      for (const auto& [name, old] : before_) {
        if (reference::l2_norm(old) == 0 && reference::l2_norm(after_.at(name)) == 0)
          usual.parameters.push_back(name);
      }
      return constants;
    }
    const bool ambiguous = has_round_factors(groups) && !sharp;
    const bool known = clips || is_norm_clipping(groups, sharp ? 3 : 1) || row_limit();
    return {{known && !ambiguous ? ChangeKind::clipping : ChangeKind::unseen, changed_}};
  }

 private:
  /// Tensors that were all multiplied by one factor.
  struct Group {
    double factor;
    std::vector<std::string> names;
  };

  bool became(const std::string& name, const at::Tensor& expected) const {
    return distance(after_.at(name), expected) <= doubt_ * reference::l2_norm(expected);
  }

  std::optional<double> value_limit() const {
    double limit = 0;
    for (const std::string& name : changed_)
      limit = std::max(limit, after_.at(name).abs().max().item<double>());
    const auto clamped = [&](const std::string& name) {
      return became(name, before_.at(name).clamp(-limit, limit));
    };
    return limit > 0 && std::ranges::all_of(changed_, clamped) ? std::optional(limit)
                                                               : std::nullopt;
  }

  // Empty unless each changed tensor is a multiple of what it was.
  std::vector<Group> groups_by_factor() const {
    std::vector<Group> groups;
    for (const std::string& name : changed_) {
      const at::Tensor old = before_.at(name).to(at::kDouble);
      const double factor = inner_product(after_.at(name), old) / inner_product(old, old);
      if (!became(name, factor * old)) return {};
      auto group = std::ranges::find_if(groups, [&](const Group& each) {
        return std::abs(each.factor - factor) <= doubt_ * std::abs(factor);
      });
      if (group == groups.end()) group = groups.insert(groups.end(), {factor, {}});
      group->names.push_back(name);
    }
    return groups;
  }

  // The group's new norm, of order 2, 1 or infinity or over the weights' norm, if that is round.
  std::optional<double> threshold_of(const Group& group, int digits) const {
    double squares = 0;
    double sum = 0;
    double largest = 0;
    double weight_squares = 0;
    for (const std::string& name : group.names) {
      const at::Tensor sizes = after_.at(name).to(at::kDouble).abs();
      squares += inner_product(sizes, sizes);
      sum += sizes.sum().item<double>();
      largest = std::max(largest, sizes.max().item<double>());
      weight_squares += inner_product(weights_.at(name), weights_.at(name));
    }
    const double weight_norm = std::max(std::sqrt(weight_squares), kLeastWeightNorm);
    const double norm = std::sqrt(squares);
    for (const auto& [found, divisor] :
         {std::pair{norm, 1.0}, {largest, 1.0}, {sum, 1.0}, {norm, weight_norm}}) {
      const double doubt = doubt_ + kClipEpsilon * group.factor / found;
      if (const auto threshold = as_round(found / divisor, digits, doubt)) return threshold;
    }
    return std::nullopt;
  }

  bool is_norm_clipping(const std::vector<Group>& groups, int digits) const {
    return !groups.empty() && std::ranges::all_of(groups, [&](const Group& group) {
      return group.factor > 0 && group.factor <= 1 && threshold_of(group, digits);
    });
  }

  static bool has_round_factors(const std::vector<Group>& groups) {
    const auto is_round = [](const Group& group) {
      const double inverse = 1 / group.factor;
      const double doubt = chain_roundoff(at::kFloat);
      const bool power_of_two = std::exp2(std::round(std::log2(inverse))) == inverse;
      return power_of_two || as_round(group.factor, 3, doubt) || as_round(inverse, 3, doubt);
    };
    return !groups.empty() && std::ranges::all_of(groups, is_round);
  }

  // Adaptive clipping (Brock et al., 2021): no row's norm exceeds a share of its weights' norm.
  std::optional<double> row_limit() const {
    const auto row_ratios = [&](const TensorMap& gradient, const std::string& name) {
      const auto norms = [](const at::Tensor& x) {
        const at::Tensor rows = x.dim() < 2 ? x.reshape({1, -1}) : x.flatten(1);
        return rows.to(at::kDouble).square().sum(1, /*keepdim=*/true).sqrt();
      };
      return norms(gradient.at(name)) / norms(weights_.at(name)).clamp_min(kLeastWeightNorm);
    };
    double limit = 0;
    for (const std::string& name : changed_)
      limit = std::max(limit, row_ratios(after_, name).max().item<double>());
    for (const std::string& name : changed_) {
      const at::Tensor& old = before_.at(name);
      const at::Tensor factors = (limit / row_ratios(before_, name)).clamp_max(1);
      const at::Tensor rows = old.reshape({factors.size(0), -1}).to(at::kDouble);
      if (!became(name, (rows * factors).view(old.sizes()))) return std::nullopt;
    }
    return as_round(limit, 2, doubt_);
  }

  const TensorMap& before_;
  const TensorMap& after_;
  const TensorMap& weights_;
  std::vector<std::string> changed_;
  double doubt_ = 0;  // relative, of a norm or a factor that the trainer computed
};

}  // namespace

std::vector<GradientChange> infer_changes(const TensorMap& before, const TensorMap& after,
                                          const TensorMap& weights, int64_t edits) {
  const auto fits = [&](const auto& each) {
    return after.contains(each.first) && weights.contains(each.first);
  };
  if (!std::ranges::all_of(before, fits)) return {};  // the judge will say what is missing
  std::vector<GradientChange> changes = EditClassifier(before, after, weights).classify();
  for (GradientChange& change : changes) change.may_divide = edits > 1;
  return changes;
}

void migrate_changes(StepRecord& record) {
  Observed& observed = record.observed;
  const TensorMap& weights =
      record.before.weights.empty() ? record.after.weights : record.before.weights;
  observed.changes = infer_changes(observed.raw_gradient, record.gradient, weights, observed.edits);
  if (observed.applied_gradient.size() != record.gradient.size() || record.gradient.empty()) return;
  const Clipped clipped = replay_clippings(record);
  if (compare_clipped(observed.applied_gradient, clipped).passes()) return;
  for (GradientChange change :
       infer_changes(clipped.gradient, observed.applied_gradient, weights, 0)) {
    change.after_clipping = true;
    observed.changes.push_back(change);
  }
}

}  // namespace twinstep
