#pragma once

#include <cstdint>
#include <span>

namespace twinstep {

/// The seconds of the same step by each trainer, taken back to back.
struct TimedPair {
  double reference = 0;
  double optimized = 0;
};

/// A ratio of times with its 95% confidence interval.
struct Speedup {
  double value = 0;
  double low = 0;
  double high = 0;
};

/// The reference's total time over the optimized trainer's. Needs two pairs or more.
Speedup estimate_speedup(std::span<const TimedPair> pairs);

/// The 97.5th percentile of Student's t.
double student_t_975(int64_t degrees_of_freedom);

}  // namespace twinstep
