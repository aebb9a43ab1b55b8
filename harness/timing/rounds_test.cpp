#include "harness/timing/rounds.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace twinstep {
namespace {

TEST(RelativeSpeed, ComparesTimePerFlopAndIgnoresWhatSlowsAWholeRound) {
  // The second does ten times the work in five times the time.
  const Rounds times{{{1, 100}, {3, 100}}, {{5, 1000}, {15, 1000}}};
  const Speedup speed = relative_speed(times, 1, 0);
  EXPECT_DOUBLE_EQ(speed.value, 2);
  EXPECT_NEAR(speed.low, 2, 1e-9);
  EXPECT_NEAR(speed.high, 2, 1e-9);
  EXPECT_THROW(relative_speed({{{1, 1}}, {{1, 1}}}, 0, 1), std::invalid_argument);
}

TEST(RelativeSpeed, TheIntervalHoldsTheTruthNineteenTimesInTwenty) {
  std::mt19937_64 random(1);
  std::lognormal_distribution<double> noise(0, 0.1);
  for (const auto& [trainers, rounds] : {std::pair{2, 2}, {6, 2}, {3, 10}}) {
    int held = 0;
    for (int trial = 0; trial < 2000; ++trial) {
      Rounds times(trainers);
      for (int round = 0; round < rounds; ++round) {
        const double machine = noise(random);
        for (int i = 0; i < trainers; ++i) {
          times[i].push_back({machine * noise(random) * (i + 1), 1});
        }
      }
      const Speedup speed = relative_speed(times, 0, 1);
      held += speed.low <= 2 && 2 <= speed.high ? 1 : 0;
    }
    EXPECT_NEAR(held, 1900, 35) << trainers << " trainers, " << rounds << " rounds";
  }
}

}  // namespace
}  // namespace twinstep
