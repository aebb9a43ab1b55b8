#include "harness/judge/stages/clipping.h"

#include "harness/judge/noise/allowance.h"
#include "harness/judge/stages/excerpt.h"
#include "harness/judge/stages/sampled_update.h"
#include "reference/optimizers/optimizer.h"

#include <ATen/ops/stack.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace twinstep {

Comparisons compare_given_norms(const StepRecord& record) {
  const std::vector<Clipping>& clippings = record.observed.clippings;
  if (clippings.empty() || !clippings[0].given_norm || !clippings[0].norm) return {};
  const double given = clippings[0].norm.value_or(0);
  if (record.sample) return {compare_sampled_norm(*record.sample, record.gradient, given)};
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
    add_excerpt(all.back(), found, truth);
  }
  return *worst_of(all);
}

}  // namespace twinstep
