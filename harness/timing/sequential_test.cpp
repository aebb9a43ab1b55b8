#include "harness/timing/sequential.h"

#include <gmock/gmock.h>

#include <map>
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

// A sample of 40 turns, in a tenth of which a neighbour slows one side, up to fivefold.
PairedSample draw_disturbed(std::mt19937& random, double ratio) {
  std::vector<PairedSample> turns(40);
  for (PairedSample& turn : turns) {
    turn = draw(random, ratio);
    for (double* side : {&turn.base, &turn.head}) {
      if (std::bernoulli_distribution(0.05)(random))
        *side *= std::uniform_real_distribution(1.0, 5.0)(random);
    }
  }
  return sample_of(turns);
}

// The answers of kTrials gates, each with time for 12 samples.
std::map<Answer, int> disturbed_answers(double ratio, bool robust) {
  std::mt19937 random(4);
  std::map<Answer, int> answers;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::vector<PairedSample> samples;
    Decision decision;
    while (!decision.settled && samples.size() < 12) {
      samples.push_back(draw_disturbed(random, ratio));
      decision = decide(
          robust ? estimate_robustly(samples, 0.05, 0.05) : estimate_time_ratio(samples, 0.05),
          0.05);
    }
    ++answers[decision.answer];
  }
  return answers;
}

TEST(Sequential, TypicalTurnsDecideWhereTotalsCannot) {
  EXPECT_GT(disturbed_answers(1, false)[Answer::inconclusive], kTrials / 2);
  EXPECT_LT(disturbed_answers(1, true)[Answer::inconclusive], kTrials / 10);
  EXPECT_LE(disturbed_answers(1, true)[Answer::slower], kTrials / 100);
  EXPECT_LE(disturbed_answers(1.05, true)[Answer::slower], kTrials / 20);
  EXPECT_GE(disturbed_answers(1.2, true)[Answer::slower], kTrials * 19 / 20);
}

TEST(Sequential, AHeadWhoseEveryTenthStepIsSlowIsSlower) {
  std::mt19937 random(5);
  std::vector<PairedSample> samples(8);
  for (PairedSample& sample : samples) {
    std::vector<PairedSample> turns(40);
    for (size_t i = 0; i < turns.size(); ++i) turns[i] = draw(random, i % 10 == 0 ? 4 : 1);
    sample = sample_of(turns);
    EXPECT_NEAR(sample.typical_ratio.value_or(0), 1, 0.05);
  }
  EXPECT_EQ(decide(estimate_robustly(samples, 0.05, 0.05), 0.05).answer, Answer::slower);
}

TEST(Sequential, OneWildSampleDoesNotKeepAGateOpen) {
  std::mt19937 random(6);
  std::vector<PairedSample> samples(16);
  for (PairedSample& sample : samples) sample = draw(random, 1.33);
  samples[3].base *= 20;
  EXPECT_EQ(decide(estimate_time_ratio(samples, 0.05), 0.05).answer, Answer::inconclusive);
  EXPECT_EQ(decide(estimate_robustly(samples, 0.05, 0.05), 0.05).answer, Answer::slower);
}

}  // namespace
}  // namespace twinstep
