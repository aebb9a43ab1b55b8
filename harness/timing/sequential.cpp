#include "harness/timing/sequential.h"

namespace twinstep {
namespace {

// The interval is tightest for differences of about 3 standard deviations of one sample.
constexpr double kEffectVariance = 9;

}  // namespace

// A t interval that is looked at after every sample errs far more often than it says. This one
// inverts the scale-invariant mixture t test (Lai 1976) on the logarithms of the ratios. For a
// supposed mean at a distance d from the samples' mean,
//   x = n d^2 / squares,  g = n * kEffectVariance, and
//   evidence = ((1 + x) / (1 + x / (1 + g)))^(n/2) / sqrt(1 + g)
// is a martingale at the true mean, so it ever passes 1 / risk with probability at most `risk`.
TimeRatio estimate_time_ratio(std::span<const PairedSample> samples, double risk) {
  const auto n = static_cast<double>(samples.size());
  double mean = 0;
  for (const PairedSample& sample : samples) mean += std::log(sample.head / sample.base) / n;
  if (samples.size() < kFewestSamples) return {.value = std::exp(mean)};

  double squares = 0;
  for (const PairedSample& sample : samples) {
    squares += std::pow(std::log(sample.head / sample.base) - mean, 2);
  }
  const double g = n * kEffectVariance;
  const double bound = std::pow(std::sqrt(1 + g) / risk, 2 / n);
  if (bound >= 1 + g) return {.value = std::exp(mean)};
  const double margin = std::sqrt((bound - 1) / (1 - bound / (1 + g)) * squares / n);
  return {.value = std::exp(mean), .low = std::exp(mean - margin), .high = std::exp(mean + margin)};
}

Decision decide(const TimeRatio& ratio, double max_slowdown) {
  const double limit = 1 + max_slowdown;
  if (ratio.low > limit) return {.answer = Answer::slower, .settled = true};
  if (ratio.high > limit) return {.answer = Answer::inconclusive, .settled = false};
  if (ratio.low >= 1 / limit) return {.answer = Answer::same, .settled = true};
  if (ratio.high < 1) return {.answer = Answer::faster, .settled = true};
  return {.answer = Answer::same, .settled = false};  // within the limit, and perhaps faster
}

}  // namespace twinstep
