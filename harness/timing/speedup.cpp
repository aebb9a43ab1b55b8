#include "harness/timing/speedup.h"

#include <boost/math/distributions/students_t.hpp>

#include <cmath>
#include <stdexcept>

namespace twinstep {

double student_t_975(int64_t degrees_of_freedom) {
  // By default Boost computes in long double, whose code is slow to compile.
  using Policy = boost::math::policies::policy<boost::math::policies::promote_double<false>>;
  const boost::math::students_t_distribution<double, Policy> distribution(
      static_cast<double>(degrees_of_freedom));
  return boost::math::quantile(distribution, 0.975);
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
  return {.value = ratio, .low = ratio * std::exp(-margin), .high = ratio * std::exp(margin)};
}

}  // namespace twinstep
