#include "harness/judge/stages/clipping.h"

#include "harness/judge/noise/allowance.h"
#include "reference/optimizers/optimizer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace twinstep {
namespace {

constexpr double kClipEpsilon = 1e-6;      // that clipping code adds to the norm
constexpr double kLeastWeightNorm = 1e-3;  // of adaptive clipping, in its paper and in timm

// The number of that many significant digits which `value` is, within a relative `doubt`.
std::optional<double> as_round(double value, int digits, double doubt) {
  const double round = std::strtod(fmt::format("{:.{}g}", value, digits).c_str(), nullptr);
  return std::abs(round - value) <= doubt * std::abs(value) ? std::optional(round) : std::nullopt;
}

Edit as_multiplication(const std::map<std::string, double>& factors) {
  const auto& [name, factor] = *factors.begin();
  const std::string which = factors.size() == 1 ? " of " + name : "";
  return {EditKind::constant, fmt::format("multiplies the gradient{} by {:.6g}", which, factor),
          factors};
}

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

  Edit classify() const {
    if (const auto limit = value_limit())
      return {EditKind::clipping, fmt::format("clips the gradient's values to {:.3g}", *limit)};
    const auto groups = groups_by_factor();
    const std::map<std::string, double> factors = factors_of(groups);
    // With more digits, or in 16 bits, a number is too often round by chance.
    const bool sharp = doubt_ < 1e-3;
    const std::optional<Edit> clipping = as_norm_clipping(groups, 1);
    if (has_round_factors(groups)) {
      if (!clipping) return as_multiplication(factors);
      if (!sharp)
        return {EditKind::other, "either clips the gradient or scales it by a constant", factors};
    }
    if (clipping) return *clipping;
    if (auto edit = as_norm_clipping(groups, sharp ? 3 : 1)) return *edit;
    if (const auto limit = row_limit()) {
      return {EditKind::clipping,
              fmt::format("clips each row of the gradient to {:g} of its weights' norm", *limit)};
    }
    return {EditKind::other, "changes the gradient in a way that is no known form of clipping",
            factors};
  }

 private:
  /// Tensors that were all multiplied by one factor.
  struct Group {
    double factor;
    std::vector<std::string> names;
  };

  static std::map<std::string, double> factors_of(const std::vector<Group>& groups) {
    std::map<std::string, double> factors;
    for (const Group& group : groups) {
      for (const std::string& name : group.names) factors[name] = group.factor;
    }
    return factors;
  }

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

  std::optional<Edit> as_norm_clipping(const std::vector<Group>& groups, int digits) const {
    std::optional<double> threshold;
    for (const Group& group : groups) {
      if (group.factor <= 0 || group.factor > 1) return std::nullopt;
      threshold = threshold_of(group, digits);
      if (!threshold) return std::nullopt;
    }
    if (!threshold) return std::nullopt;
    return Edit{EditKind::clipping, fmt::format("clips the gradient's norm to {:g}", *threshold),
                factors_of(groups)};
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

Edit classify_edit(const TensorMap& before, const TensorMap& after, const TensorMap& weights) {
  return EditClassifier(before, after, weights).classify();
}

Edit EditHistory::classify(const TensorMap& before, const TensorMap& after,
                           const TensorMap& weights) {
  Edit edit = classify_edit(before, after, weights);
  const double roundoff = chain_roundoff(at::kFloat);
  // Also where it looks like clipping: a constant leaves a round norm now and then, by chance.
  bool constant = edit.kind != EditKind::constant && !edit.factors.empty();
  for (const auto& [name, factor] : edit.factors) {
    const double norm = reference::l2_norm(before.at(name));
    // A factor that followed from the norm would have moved as far as that has.
    constant = constant && factors_.contains(name) &&
               std::abs(factor - factors_[name]) <= roundoff * std::abs(factor) &&
               std::abs(norm - norms_[name]) >
                   kNoiseMultiple * chain_roundoff(after.at(name).scalar_type()) * norm;
    norms_[name] = norm;
  }
  factors_ = edit.factors;
  return constant ? as_multiplication(factors_) : edit;
}

Comparisons compare_given_norms(const StepRecord& record) {
  const std::vector<Clipping>& clippings = record.observed.clippings;
  if (clippings.empty() || !clippings[0].given_norm || !clippings[0].norm) return {};
  const double given = clippings[0].norm.value_or(0);
  Comparisons candidates;
  for (const bool all : {false, true}) {
    for (const double order : {2.0, 1.0, double{INFINITY}}) {
      std::vector<at::Tensor> norms;
      double doubt = 0;
      for (const auto& [name, tensor] : record.gradient) {
        if (!all && std::ranges::count(clippings[0].parameters, name) == 0) continue;
        norms.push_back(tensor.to(at::kDouble).norm(order));
        doubt =
            std::max(doubt, 2 * chain_roundoff(tensor.scalar_type()) + narrow_norm_error(tensor));
      }
      const double norm = norms.empty() ? 0 : at::stack(norms).norm(order).item<double>();
      candidates.push_back(
          {Stage::grad_norm, "", "norm for clipping", std::abs(given - norm), doubt * norm, norm});
      if (candidates.back().passes()) return {candidates.back()};
    }
  }
  candidates[0].hint =
      fmt::format("the gradient is clipped as if its norm were {:.7g}, and it is {:.7g}", given,
                  candidates[0].size);
  return {candidates[0]};
}

Clipped replay_clippings(const StepRecord& record) {
  Clipped clipped{copy_as(record.gradient, at::kDouble)};
  for (const Clipping& clipping : record.observed.clippings) {
    double squares = 0;
    double doubt = 0;
    for (const std::string& name : clipping.parameters) {
      const at::Tensor& tensor = record.gradient.at(name);
      squares += std::pow(reference::l2_norm(clipped.gradient.at(name)), 2);
      // The norm, the factor and the product are each rounded.
      doubt = std::max(doubt, 4 * chain_roundoff(tensor.scalar_type()) +
                                  (clipping.norm ? 0 : narrow_norm_error(tensor)));
    }
    const double norm = clipping.norm.value_or(std::sqrt(squares));
    const double factor = std::min(1.0, clipping.max_norm / (norm + kClipEpsilon));
    for (const std::string& name : clipping.parameters) {
      const at::Tensor& tensor = clipped.gradient.at(name);
      const auto& limit = clipping.max_value;
      limit ? tensor.clamp_(-*limit, *limit) : tensor.mul_(factor);
    }
    // A trainer's own code may leave the epsilon out.
    clipped.doubt += doubt + (clipping.norm || norm == 0 ? 0 : kClipEpsilon / norm);
  }
  return clipped;
}

Comparison compare_clipped(const TensorMap& applied, const Clipped& expected) {
  Comparisons all;
  for (const auto& [name, truth] : expected.gradient) {
    const at::Tensor& found = applied.at(name);
    const double least = found.dtype() == at::kHalf ? 0x1p-24 : 0x1p-126;
    all.push_back(
        {.stage = Stage::update,
         .tensor = name,
         .quantity = "clipping",
         .error = distance(found, truth),
         .allowed = expected.doubt * reference::l2_norm(truth) + least * std::sqrt(truth.numel())});
  }
  return *worst_of(all);
}

}  // namespace twinstep
