#include "harness/judge/watch/incident_finder.h"

#include <gmock/gmock.h>

#include <cmath>
#include <functional>
#include <numbers>
#include <random>

namespace twinstep {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Pair;

/// A run whose numbers have log-normal noise of that spread. `change` gets each reading.
std::vector<std::pair<int64_t, Cause>> incidents_in(const std::function<void(StepReading&)>& change,
                                                    double spread = 0.05, uint32_t seed = 1) {
  std::mt19937 generator(seed);
  std::lognormal_distribution noise(0.0, spread);
  IncidentFinder finder({});
  std::vector<std::pair<int64_t, Cause>> found;
  double last_rate = 0;
  for (int64_t step = 1; step <= 1000; ++step) {
    StepReading reading{.step = step,
                        .loss = (1 + 3 / std::sqrt(step)) * noise(generator),
                        .tokens = 64,
                        .gradient = noise(generator),
                        .last_update = last_rate * noise(generator),
                        .rates = {0.01},
                        .declared_rate = 0.01};
    change(reading);
    last_rate = reading.rates[0];
    if (const auto incident = finder.see(reading).incident)
      found.emplace_back(incident->step, incident->cause);
  }
  return found;
}

auto with_rate(const std::function<double(double step)>& factor) {
  return incidents_in(
      [&](StepReading& each) { each.rates[0] *= factor(static_cast<double>(each.step)); });
}

double cosine(double share) { return (1 + std::cos(std::numbers::pi * share)) / 2; }

TEST(Incidents, NoiseIsNoneEvenWithAHeavyTail) {
  for (uint32_t seed = 0; seed < 10; ++seed) {
    for (const double spread : {0.01, 0.3, 1.5})
      EXPECT_THAT(incidents_in([](StepReading&) {}, spread, seed), IsEmpty()) << seed;
  }
}

TEST(Incidents, PlannedSchedulesAreNone) {
  EXPECT_THAT(with_rate([](double t) { return std::min((t - 1) / 100, 1.0); }), IsEmpty());
  EXPECT_THAT(with_rate([](double t) { return t < 200 ? 1e-4 : 1; }), IsEmpty());
  EXPECT_THAT(with_rate([](double t) { return cosine(std::fmod(t, 300) / 300); }), IsEmpty());
  EXPECT_THAT(with_rate([](double t) { return std::abs(std::remainder(t, 200)) / 100; }),
              IsEmpty());
}

TEST(Incidents, ACosinePastItsEndIsOneWhetherItIsSteppedByStepsOrByEpochs) {
  EXPECT_THAT(with_rate([](double t) { return cosine(t / 400.3); }),
              ElementsAre(Pair(401, Cause::schedule_overrun)));
  EXPECT_THAT(with_rate([](double t) { return cosine(std::floor(t / 10) / 50); }),
              ElementsAre(Pair(510, Cause::schedule_overrun)));
}

TEST(Incidents, EachSpikeIsOne) {
  const auto spike = [](StepReading& each) {
    if (each.step == 200) each.loss = 9;
    if (each.step == 600) each.gradient = 50;
    if (each.step == 801) each.last_update = 1;
  };
  EXPECT_THAT(incidents_in(spike),
              ElementsAre(Pair(200, Cause::loss_jump), Pair(600, Cause::gradient_jump),
                          Pair(800, Cause::update_jump)));
}

TEST(Incidents, AnEpochsSmallLastBatchIsNoneAndHidesNone) {
  const auto change = [](StepReading& each) {
    if (each.step % 170 == 0) each.tokens = 4, each.gradient = 13;
    if (each.step == 758) each.gradient = 100;
  };
  EXPECT_THAT(incidents_in(change, 0.2), ElementsAre(Pair(758, Cause::gradient_jump)));
}

TEST(Incidents, AGradientMayClimbOffAPlateauButNotWithoutEnd) {
  const auto climbs_to = [](double height) {
    return incidents_in([=](StepReading& each) {
      each.gradient *= std::clamp(std::pow(1.5, each.step - 400), 1.0, height);
    });
  };
  EXPECT_THAT(climbs_to(8), IsEmpty());
  EXPECT_THAT(climbs_to(1000), ElementsAre(Pair(407, Cause::gradient_jump)));
}

TEST(Incidents, ASignedLossMayRiseAsFarAsItHasFallen) {
  const auto rises_to = [](double height) {
    return incidents_in([=](StepReading& each) {
      const double noise = 0.1 * std::sin(each.step);
      each.loss = each.step == 700 ? height : each.step % 90 == 0 ? -3 : noise;
    });
  };
  EXPECT_THAT(rises_to(3), IsEmpty());
  EXPECT_THAT(rises_to(1000), ElementsAre(Pair(700, Cause::loss_jump)));
}

TEST(Incidents, AChangeIsBlamedOnlyIfSomethingFollowsAndItIsNoHabit) {
  const auto run = [](int64_t every, double later_loss) {
    return incidents_in([=](StepReading& each) {
      if (each.step % every == 0) each.weights = {"head.weight", 0.5};
      if (each.step == 605) each.loss = later_loss;
    });
  };
  EXPECT_THAT(run(600, 1), IsEmpty());
  EXPECT_THAT(run(600, 9), ElementsAre(Pair(600, Cause::state_changed)));
  EXPECT_THAT(run(5, 9), ElementsAre(Pair(605, Cause::loss_jump)));
}

TEST(Incidents, ALossScaleMayOverflowButNotForEver) {
  const auto overflows = [](int64_t steps) {
    return incidents_in([=](StepReading& each) {
      each.skipped = each.step > 100 && each.step <= 100 + steps;
      if (each.skipped) each.gradient = INFINITY;
    });
  };
  EXPECT_THAT(overflows(10), IsEmpty());
  EXPECT_THAT(overflows(500), ElementsAre(Pair(130, Cause::not_finite)));
}

}  // namespace
}  // namespace twinstep
