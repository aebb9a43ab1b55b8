#pragma once

// Is head slower than base? Decided from samples as they come in (docs/how-it-works.md).

#include "harness/io/enum_names.h"

#include <cmath>
#include <cstdint>
#include <optional>
#include <span>

namespace twinstep {

/// The seconds that base and head each took for the same work, interleaved.
struct PairedSample {
  double base = 0;
  double head = 0;
  /// Of a sample of several turns: head's time over base's, without the turns that were disturbed.
  std::optional<double> typical_ratio;
};

/// The mean times of the turns, and the interquartile mean of their log ratios.
PairedSample sample_of(std::span<const PairedSample> turns);

/// Head's time over base's.
struct TimeRatio {
  double value = 1;
  double low = 0;
  double high = INFINITY;
};

inline constexpr size_t kFewestSamples = 4;

/// The interval misses the truth with probability at most `risk`, however often it is looked at
/// and whenever sampling stops. It is unbounded with fewer than kFewestSamples.
TimeRatio estimate_time_ratio(std::span<const PairedSample> samples, double risk);

/// As that, but by the typical turns and samples, which a busy machine moves far less. Where the
/// total times lie on the other side of the limit, as when every tenth step is slow, it is theirs.
TimeRatio estimate_robustly(std::span<const PairedSample> samples, double risk,
                            double max_slowdown);

enum class Answer : uint8_t { faster, same, inconclusive, slower };
constexpr auto names_of(Answer) { return names("faster", "same", "inconclusive", "slower"); }

struct Decision {
  Answer answer = Answer::inconclusive;
  bool settled = false;  // else more samples may change the answer
};

/// `max_slowdown` is a fraction: 0.05 for 5%.
Decision decide(const TimeRatio& ratio, double max_slowdown);

}  // namespace twinstep
