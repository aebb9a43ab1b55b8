#include "harness/timing/sequential.h"

#include <algorithm>
#include <numbers>
#include <numeric>
#include <vector>

namespace twinstep {
namespace {

// The interval is tightest for differences of about 3 standard deviations of one sample.
constexpr double kEffectVariance = 9;
constexpr double kMedianShareOfRisk = 0.2;

double mean_of(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

std::vector<double> log_ratios(std::span<const PairedSample> samples, bool typical) {
  std::vector<double> logs;
  for (const PairedSample& each : samples) {
    const double total = each.head / each.base;
    logs.push_back(std::log(typical ? each.typical_ratio.value_or(total) : total));
  }
  return logs;
}

// A t interval that is looked at after every sample errs far more often than it says. This one
// inverts the scale-invariant mixture t test (Lai 1976) on the logarithms of the ratios. For a
// supposed mean at a distance d from the samples' mean,
//   x = n d^2 / squares,  g = n * kEffectVariance, and
//   evidence = ((1 + x) / (1 + x / (1 + g)))^(n/2) / sqrt(1 + g)
// is a martingale at the true mean, so it ever passes 1 / risk with probability at most `risk`.
TimeRatio interval_of_mean(std::span<const double> logs, double risk) {
  const auto n = static_cast<double>(logs.size());
  const double mean = mean_of(logs);
  if (logs.size() < kFewestSamples) return {.value = std::exp(mean)};

  double squares = 0;
  for (const double each : logs) squares += std::pow(each - mean, 2);
  const double g = n * kEffectVariance;
  const double bound = std::pow(std::sqrt(1 + g) / risk, 2 / n);
  if (bound >= 1 + g) return {.value = std::exp(mean)};
  const double margin = std::sqrt((bound - 1) / (1 - bound / (1 + g)) * squares / n);
  return {.value = std::exp(mean), .low = std::exp(mean - margin), .high = std::exp(mean + margin)};
}

// The same for the median, by the sign test, which one wild sample cannot spoil. With k of the n
// samples below a supposed median, evidence = 2^n * Beta(k + 1/2, n - k + 1/2) / pi.
TimeRatio interval_of_median(std::vector<double> logs, double risk) {
  std::ranges::sort(logs);
  const size_t n = logs.size();
  TimeRatio ratio{.value = std::exp((logs[(n - 1) / 2] + logs[n / 2]) / 2)};
  for (size_t k = 0; 2 * k + 1 < n; ++k) {
    const double log_evidence =
        static_cast<double>(n) * std::numbers::ln2 + std::lgamma(static_cast<double>(k) + 0.5) +
        std::lgamma(static_cast<double>(n - k) + 0.5) - std::lgamma(static_cast<double>(n) + 1) -
        std::log(std::numbers::pi);
    if (log_evidence < -std::log(risk)) break;
    ratio.low = std::exp(logs[k]);
    ratio.high = std::exp(logs[n - 1 - k]);
  }
  return ratio;
}

}  // namespace

PairedSample sample_of(std::span<const PairedSample> turns) {
  const auto count = static_cast<double>(turns.size());
  PairedSample sample;
  for (const PairedSample& turn : turns) {
    sample.base += turn.base / count;
    sample.head += turn.head / count;
  }
  std::vector<double> logs = log_ratios(turns, /*typical=*/false);
  std::ranges::sort(logs);
  const size_t quarter = logs.size() / 4;
  sample.typical_ratio =
      std::exp(mean_of(std::span(logs).subspan(quarter, logs.size() - 2 * quarter)));
  return sample;
}

TimeRatio estimate_time_ratio(std::span<const PairedSample> samples, double risk) {
  return interval_of_mean(log_ratios(samples, /*typical=*/false), risk);
}

TimeRatio estimate_robustly(std::span<const PairedSample> samples, double risk,
                            double max_slowdown) {
  const std::vector<double> logs = log_ratios(samples, /*typical=*/true);
  const TimeRatio mean = interval_of_mean(logs, (1 - kMedianShareOfRisk) * risk);
  const TimeRatio median = interval_of_median(logs, kMedianShareOfRisk * risk);
  const TimeRatio& typical = median.high - median.low < mean.high - mean.low ? median : mean;
  const TimeRatio total = estimate_time_ratio(samples, risk);
  const double limit = 1 + max_slowdown;
  return (typical.value > limit) == (total.value > limit) ? typical : total;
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
