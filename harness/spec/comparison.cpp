#include "harness/spec/comparison.h"

#include <algorithm>
#include <cmath>

namespace twinstep {

double Comparison::ratio() const {
  if (error == 0 && passes()) return 0;
  const double ratio = error / allowed;
  return std::isnan(ratio) ? INFINITY : ratio;
}

Comparison unusable(Stage stage, std::string quantity, std::string why, std::string tensor) {
  return {.stage = stage,
          .tensor = std::move(tensor),
          .quantity = std::move(quantity),
          .error = INFINITY,
          .hint = std::move(why)};
}

Comparisons where_truth_is_finite(Comparisons comparisons) {
  for (Comparison& each : comparisons) {
    if (std::isfinite(each.size) && std::isfinite(each.allowed)) continue;
    each = {
        .stage = each.stage, .tensor = each.tensor, .quantity = each.quantity, .lacks_truth = true};
  }
  return comparisons;
}

bool all_pass(const Comparisons& comparisons) {
  return std::ranges::all_of(comparisons, &Comparison::passes);
}

void add_hint(Comparisons& comparisons, const std::string& hint, std::optional<Cause> cause) {
  for (Comparison& comparison : comparisons) {
    if (!comparison.passes() && !comparison.cause) comparison.cause = cause;
    if (comparison.passes() || hint.empty()) continue;
    comparison.hint += (comparison.hint.empty() ? "" : "; ") + hint;
  }
}

const Comparison* most_telling(const Comparisons& comparisons) {
  const Comparison* named = nullptr;
  for (const Comparison& each : comparisons) {
    if (each.passes()) continue;
    if (each.module) return &each;
    if (!each.tensor.empty() && (named == nullptr || each.ratio() > named->ratio())) named = &each;
  }
  return named != nullptr ? named : worst_of(comparisons);
}

const Comparison* worst_of(const Comparisons& comparisons) {
  const auto worst = std::ranges::max_element(comparisons, {}, &Comparison::ratio);
  return worst == comparisons.end() ? nullptr : &*worst;
}

}  // namespace twinstep
