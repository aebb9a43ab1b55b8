#include "harness/judge/stages/sum_check.h"

#include "harness/judge/noise/allowance.h"
#include "reference/optimizers/optimizer.h"

#include <ATen/TensorOperators.h>
#include <fmt/format.h>

#include <algorithm>

namespace twinstep {
namespace {

constexpr double kMostDoubt =
    0.1;  // of a weight that is judged, where little gradient is left to read

struct Multiple {
  double value = 1;
  double doubt = 0;  // relative
};

// The median over the tensors, which a wrong one does not move.
Multiple common_multiple(const TensorMap& gradient, const SumEvidence& evidence) {
  std::vector<Multiple> all;
  for (const auto& [name, sum] : evidence.sum) {
    const double size = reference::l2_norm(sum);
    if (size <= evidence.rounding.at(name)) continue;
    all.push_back(
        {inner_product(gradient.at(name), sum) / (size * size), evidence.rounding.at(name) / size});
  }
  if (all.empty()) return {.doubt = evidence.sum.empty() ? 0.0 : 1.0};
  const auto median = [&](double Multiple::* field) {
    std::ranges::sort(all, {}, field);
    return all[all.size() / 2].*field;
  };
  return {median(&Multiple::value), median(&Multiple::doubt)};
}

Comparisons compare_tensors(const TensorMap& gradient, const SumEvidence& evidence,
                            const Multiple& multiple) {
  Comparisons all;
  for (const auto& [name, sum] : evidence.sum) {
    const at::Tensor expected = sum.to(at::kDouble) * multiple.value;
    const double size = reference::l2_norm(expected);
    Comparison& each = all.emplace_back(Comparison{
        .stage = Stage::gradient,
        .tensor = name,
        .quantity = "sum of what backward gave",
        .error = distance(gradient.at(name), expected),
        .allowed = std::abs(multiple.value) * evidence.rounding.at(name) + multiple.doubt * size,
        .size = size});
    if (each.passes()) continue;
    const double factor = size > 0 ? inner_product(gradient.at(name), expected) / (size * size) : 1;
    each.hint = distance(gradient.at(name), expected * factor) <= each.allowed
                    ? fmt::format("it is {:.6g} times what backward gave for it", factor)
                    : "it is not the sum of what backward gave: it was added up or reduced in 16 "
                      "bits, or changed on the way";
  }
  return all.empty() ? all : Comparisons{*worst_of(all)};
}

}  // namespace

SumFindings compare_with_sum(const TensorMap& gradient, const SumEvidence& evidence) {
  const Multiple multiple = common_multiple(gradient, evidence);
  SumFindings findings{.comparisons = compare_tensors(gradient, evidence, multiple)};
  std::vector<LossWeight> legible = evidence.weights;
  std::erase_if(legible,
                [&](const LossWeight& each) { return each.doubt + multiple.doubt > kMostDoubt; });
  if (legible.empty() || !all_pass(findings.comparisons)) return findings;

  double total = 0;
  double bias = 0;
  for (const LossWeight& each : evidence.weights) {
    total += static_cast<double>(each.count);
    bias = std::max(bias, each.bias);
  }
  bias += multiple.doubt;
  const auto share_of = [&](const LossWeight& each) {
    return each.weight * multiple.value * total;
  };
  double weighted = 0;
  double trust = 0;
  for (const LossWeight& each : legible) {
    const double own_trust = std::pow(each.doubt + chain_roundoff(at::kFloat), -2);
    weighted += own_trust * share_of(each);
    trust += own_trust;
  }
  findings.factor = weighted / trust;
  findings.doubt = bias + 1 / std::sqrt(trust);

  Comparisons unequal;
  for (const LossWeight& each : legible) {
    unequal.push_back({.stage = Stage::gradient,
                       .quantity = "weight of some targets",
                       .error = std::abs(share_of(each) / findings.factor - 1),
                       .allowed = each.doubt + each.bias + findings.doubt,
                       .size = 1});
  }
  const auto [lowest, highest] = std::ranges::minmax(legible, {}, share_of);
  add_hint(unequal,
           fmt::format("documents are weighted unequally, from {:.4g} to {:.4g} times their share",
                       share_of(lowest), share_of(highest)));
  findings.comparisons.push_back(all_pass(unequal)
                                     ? Comparison{.stage = Stage::gradient,
                                                  .quantity = kCommonWeight,
                                                  .error = std::abs(findings.factor - 1),
                                                  .allowed = findings.doubt,
                                                  .size = 1}
                                     : *worst_of(unequal));
  return findings;
}

}  // namespace twinstep
