#include "harness/judge/watch/series.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace twinstep {
namespace {

constexpr size_t kLevelSteps = 21;
constexpr size_t kNoiseSteps = 300;
// The last steps are no part of the noise, or else a climb would keep widening its own margin.
constexpr int kUnsettledSteps = 10;
constexpr size_t kFewestSettledSteps = 20;
constexpr size_t kFewestSteps = 5;
// Times the highest deviation.
constexpr double kLeastMargin = 3;
constexpr double kMostMargin = 100;

double quantile(std::vector<double> values, double share) {
  const auto at = values.begin() + std::lround(share * static_cast<double>(values.size() - 1));
  std::ranges::nth_element(values, at);
  return *at;
}

struct Noise {
  double steps = 0;
  double usual = 0;  // deviation, either way
  double highest = 0;
};

// A positive number's steep fall is learning. One that goes below zero, as a policy's surrogate
// does, is noisy both ways, and its falls show how far it may rise.
Noise noise_in(const std::deque<double>& deviations, bool is_signed) {
  if (deviations.size() < kUnsettledSteps + kFewestSettledSteps) return {};
  std::vector<double> settled(deviations.begin(), deviations.end() - kUnsettledSteps);
  const double upward = std::ranges::max(settled);
  for (double& each : settled) each = std::abs(each);
  const double highest = is_signed ? std::ranges::max(settled) : upward;
  const double usual = quantile(settled, 0.75);
  return {static_cast<double>(settled.size()), usual, std::max(highest, usual)};
}

}  // namespace

void Series::add(double value, double spread) {
  if (!values_.empty()) deviations_.push_back((value - level_) / spread);
  values_.push_back(value);
  is_signed_ |= value < 0;
  if (values_.size() > kLevelSteps) values_.pop_front();
  if (deviations_.size() > kNoiseSteps) deviations_.pop_front();
  level_ = quantile({values_.begin(), values_.end()}, 0.5);
  highest_level_ = std::max(highest_level_, std::abs(level_));
}

double Series::peak() const { return values_.empty() ? 0 : std::ranges::max(values_); }

// Noise with a heavy tail passes its own record by far. So the margin lies as many times beyond the
// highest deviation as that lies beyond a usual one, or, for a positive number, as its record lies
// beyond its level. That is about 8 sigma for normal noise, and 5.5 in the logarithm of log-normal
// noise. Few steps have shown little of the tail, and so get more.
double Series::margin() const {
  if (values_.size() < kFewestSteps) return INFINITY;
  const auto [least, most] = std::ranges::minmax(values_);
  const Noise noise = noise_in(deviations_, is_signed_);
  if (noise.steps == 0) return kMostMargin * (most - least) + highest_level_;
  if (noise.highest == 0) return 0;
  const double for_few = std::sqrt(kNoiseSteps / noise.steps);
  const double by_usual = for_few * std::max(noise.highest / noise.usual, kLeastMargin);
  const double by_level = least > 0 ? std::pow(1 + noise.highest / level_, for_few) : 0;
  return noise.highest * std::min(std::max(by_usual, by_level), kMostMargin);
}

int Series::steps_of_rise() const {
  const Noise noise = noise_in(deviations_, is_signed_);
  if (noise.steps == 0) return 0;
  const auto is_usual = [&](double each) { return each <= noise.highest; };
  return static_cast<int>(std::find_if(deviations_.rbegin(), deviations_.rend(), is_usual) -
                          deviations_.rbegin());
}

}  // namespace twinstep
