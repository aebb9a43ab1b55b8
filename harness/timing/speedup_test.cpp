#include "harness/timing/speedup.h"

#include "harness/testing/fixtures.h"

namespace twinstep {
namespace {

TEST(StudentT, MatchesTheTables) {
  for (const auto& [freedom, value] :
       {std::pair{1, 12.706}, {2, 4.303}, {3, 3.182}, {10, 2.228}, {121, 1.980}}) {
    EXPECT_NEAR(student_t_975(freedom), value, 5e-4);
  }
}

TEST(Speedup, WhatSlowsBothHalvesOfAPairCancels) {
  const Speedup speedup = estimate_speedup(std::vector<TimedPair>{{3, 1}, {30, 10}, {0.3, 0.1}});
  EXPECT_NEAR(speedup.low, 3, 1e-9);
  EXPECT_NEAR(speedup.high, 3, 1e-9);
}

TEST(Speedup, TheIntervalCoversTheTruthNineteenTimesInTwenty) {
  std::mt19937_64 random(1);
  std::lognormal_distribution noise(0.0, 0.15);
  for (const size_t count : {4, 30}) {
    int covered = 0;
    for (int trial = 0; trial < 4000; ++trial) {
      std::vector<TimedPair> pairs(count);
      for (TimedPair& pair : pairs) {
        const double load = noise(random);
        pair = {2.5 * load * noise(random), load * noise(random)};
      }
      const Speedup speedup = estimate_speedup(pairs);
      covered += speedup.low <= 2.5 && 2.5 <= speedup.high ? 1 : 0;
    }
    EXPECT_NEAR(covered / 4000.0, 0.95, 0.015) << count;
  }
}

}  // namespace
}  // namespace twinstep
