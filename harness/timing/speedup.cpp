#include "harness/timing/speedup.h"

#include <cmath>
#include <numbers>
#include <stdexcept>

namespace twinstep {
namespace {

// P(|T| < sqrt(dof) tan(angle)), by the finite series that holds for whole degrees of freedom.
double central_probability(double angle, int64_t dof) {
  const bool odd = dof % 2 == 1;
  const double cos = std::cos(angle);
  double term = odd ? cos : 1;
  double sum = 0;
  for (int64_t power = dof % 2; power <= dof - 2; power += 2) {
    sum += term;
    term *= cos * cos * static_cast<double>(power + 1) / static_cast<double>(power + 2);
  }
  sum *= std::sin(angle);
  return odd ? (angle + sum) * 2 / std::numbers::pi : sum;
}

}  // namespace

double student_t_975(int64_t degrees_of_freedom) {
  double low = 0;
  double high = std::numbers::pi / 2;
  while (high - low > 1e-12) {
    const double middle = (low + high) / 2;
    (central_probability(middle, degrees_of_freedom) < 0.95 ? low : high) = middle;
  }
  return std::sqrt(degrees_of_freedom) * std::tan(low);
}

// The ratio estimator, with the delta method on its logarithm. Whatever slows both halves of a pair
// alike, be it a longer step or a busy machine, cancels in that pair's residual.
Speedup estimate_speedup(std::span<const TimedPair> pairs) {
  if (pairs.size() < 2) throw std::invalid_argument("estimate_speedup: needs two pairs or more");
  TimedPair total;
  for (const TimedPair& pair : pairs) {
    total.reference += pair.reference;
    total.optimized += pair.optimized;
  }
  double squares = 0;
  for (const TimedPair& pair : pairs) {
    squares += std::pow(pair.reference / total.reference - pair.optimized / total.optimized, 2);
  }
  const auto n = static_cast<double>(pairs.size());
  const double margin = student_t_975(std::ssize(pairs) - 1) * std::sqrt(squares * n / (n - 1));
  const double ratio = total.reference / total.optimized;
  return {ratio, ratio * std::exp(-margin), ratio * std::exp(margin)};
}

}  // namespace twinstep
