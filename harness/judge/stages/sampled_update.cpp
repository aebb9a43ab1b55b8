#include "harness/judge/stages/sampled_update.h"

#include "harness/judge/noise/allowance.h"

#include <fmt/format.h>

#include <cmath>

namespace twinstep {

Comparison compare_sampled_norm(const Sample& sample, const TensorMap& elements, double reported) {
  double rounding = 0;
  int64_t largest = 0;
  for (const auto& [name, tensor] : elements) {
    // In 16 bits each tensor's norm is rounded, and then the norm of those. So are our rows'.
    rounding = std::max(rounding, 3 * chain_roundoff(tensor.scalar_type()));
    largest = std::max(largest, sample.elements.at(name));
  }
  Comparisons candidates;
  for (const auto& [exact, in_fp32] : sample.norms) {
    const double doubt = narrow_norm_error(exact, in_fp32, largest) + rounding;
    candidates.push_back(
        {Stage::grad_norm, "", "norm", std::abs(reported - exact), doubt * exact, exact});
    if (candidates.back().passes()) return candidates.back();
  }
  candidates.at(0).hint =
      fmt::format("the norm is given as {:.7g}, and its own gradient's is {:.7g}", reported,
                  candidates[0].size);
  return candidates[0];
}

void weigh_as_whole(const Sample& sample, const TensorMap& elements, Comparisons& comparisons) {
  for (Comparison& each : comparisons) {
    if (!elements.contains(each.tensor)) continue;
    const double times = std::sqrt(static_cast<double>(sample.elements.at(each.tensor)) /
                                   static_cast<double>(elements.at(each.tensor).numel()));
    each.error *= times;
    each.allowed *= times;
    each.size *= times;
    if (each.storable) *each.storable *= times;
  }
}

}  // namespace twinstep
