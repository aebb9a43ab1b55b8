#include "harness/timing/sequential.h"

#include <gmock/gmock.h>

#include <random>

namespace twinstep {
namespace {

constexpr int kTrials = 400;
constexpr size_t kMostSamples = 100;

// Both sides share a machine whose speed varies threefold; each has 4% of noise of its own.
PairedSample draw(std::mt19937& random, double ratio) {
  const double machine = std::uniform_real_distribution(1.0, 3.0)(random);
  std::lognormal_distribution noise(0.0, 0.04);
  return {machine * noise(random), machine * ratio * noise(random)};
}

int trials_that_answer(Answer answer, double ratio) {
  std::mt19937 random(1);
  int count = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::vector<PairedSample> samples;
    Decision decision;
    while (!decision.settled && samples.size() < kMostSamples) {
      samples.push_back(draw(random, ratio));
      decision = decide(estimate_time_ratio(samples, 0.05), 0.05);
    }
    count += decision.answer == answer ? 1 : 0;
  }
  return count;
}

TEST(Sequential, TheIntervalHoldsTheTruthAtEveryLook) {
  std::mt19937 random(2);
  int missed = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::vector<PairedSample> samples;
    for (TimeRatio ratio; samples.size() < kMostSamples;) {
      samples.push_back(draw(random, 1.3));
      ratio = estimate_time_ratio(samples, 0.05);
      if (ratio.low <= 1.3 && 1.3 <= ratio.high) continue;
      ++missed;
      break;
    }
  }
  EXPECT_GT(missed, 0);  // it is not simply wide
  EXPECT_LE(missed, kTrials / 20);
}

TEST(Sequential, AnswersByTheTrueRatio) {
  EXPECT_EQ(trials_that_answer(Answer::slower, 1.0), 0);
  EXPECT_LE(trials_that_answer(Answer::slower, 1.05), kTrials / 20);
  EXPECT_GE(trials_that_answer(Answer::same, 1.0), kTrials * 19 / 20);
  EXPECT_GE(trials_that_answer(Answer::slower, 1.15), kTrials * 99 / 100);
  EXPECT_GE(trials_that_answer(Answer::faster, 0.8), kTrials * 99 / 100);
}

TEST(Sequential, MoreComparisonsWidenTheInterval) {
  std::mt19937 random(3);
  std::vector<PairedSample> samples(10);
  for (PairedSample& sample : samples) sample = draw(random, 1);
  EXPECT_GT(estimate_time_ratio(samples, 0.005).high, estimate_time_ratio(samples, 0.05).high);
}

TEST(Sequential, FewSamplesDecideNothingHoweverAlikeTheyAre) {
  for (std::vector<PairedSample> samples; samples.size() < 4; samples.push_back({1, 2})) {
    EXPECT_EQ(decide(estimate_time_ratio(samples, 0.05), 0.05).answer, Answer::inconclusive);
  }
}

}  // namespace
}  // namespace twinstep
