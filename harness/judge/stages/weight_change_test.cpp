#include "harness/judge/stages/weight_change.h"

#include "harness/testing/fixtures.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randn.h>

namespace twinstep {
namespace {

// Weights of 1.5 in bf16 lie 2^-7 apart, and each should rise by a twentieth of that.
TEST(WeightChange, StochasticRoundingPassesAtItsRateAndFailsAtTwiceThat) {
  constexpr double kGap = 0x1p-7;
  const at::Tensor before = at::full({20000}, 1.5, at::kBFloat16);
  const at::Tensor truth = at::full({20000}, kGap / 20, at::kDouble);
  const at::Tensor chance = at::rand({20000}, at::detail::createCPUGenerator(1));
  const auto passes = [&](const at::Tensor& gaps) {
    const at::Tensor after = (before + kGap * gaps.to(at::kFloat)).to(at::kBFloat16);
    return all_pass(compare_change(
        {.name = "w", .before = before, .after = after, .truth = truth, .noisy = truth}));
  };
  EXPECT_TRUE(passes(chance < 0.05));
  EXPECT_TRUE(passes(chance < 0));  // to the nearest
  EXPECT_FALSE(passes(chance < 0.1));
  EXPECT_FALSE(passes(-1 * (chance < 0.05)));
  EXPECT_FALSE(passes(5 * (chance < 0.01)));  // right on average, but no neighbour
}

TEST(WeightChange, OnlyWeightsThatAreRoundedToTheNearestGetNoRoomForChance) {
  constexpr double kGap = 0x1p-7;
  const at::Tensor before = at::full({100}, 1.5, at::kBFloat16);
  const at::Tensor truth = at::full({100}, 0.9 * kGap, at::kDouble);
  const at::Tensor chance = at::rand({100}, at::detail::createCPUGenerator(1));
  const auto length_after = [&](const at::Tensor& gaps) {
    const at::Tensor after = (before + kGap * gaps.to(at::kFloat)).to(at::kBFloat16);
    return compare_change(
        {.name = "w", .before = before, .after = after, .truth = truth, .noisy = truth})[1];
  };
  const Comparison nearest = length_after(chance < 1);
  EXPECT_NEAR(nearest.allowed / nearest.size, 1.0 / 9, 1e-6);  // what the rounding adds
  const Comparison random = length_after(chance < 0.8);
  EXPECT_TRUE(random.passes());
  EXPECT_GT(random.allowed / random.size, 0.3);
}

TEST(WeightChange, EqualStepsNearATieMayAllBeRoundedTheOtherWay) {
  constexpr double kGap = 0x1p-7;
  const at::Tensor before = at::full({20000}, 1.5, at::kBFloat16);
  const auto passes_with_two_gaps = [&](double true_gaps) {
    const at::Tensor truth = at::full({20000}, true_gaps * kGap, at::kDouble);
    return all_pass(compare_change({.name = "w",
                                    .before = before,
                                    .after = before + 2 * kGap,
                                    .truth = truth,
                                    .noisy = truth,
                                    .element_error = 0x1p-8}));
  };
  EXPECT_TRUE(passes_with_two_gaps(1.496));
  EXPECT_FALSE(passes_with_two_gaps(1.49));
}

// Adam's first step at a rate of 2e-5, on weights of a pretrained model's size. Over 95% stay put.
TEST(WeightChange, WeightsNearZeroDecideAStepThatMostWeightsCannotTake) {
  const auto generator = at::detail::createCPUGenerator(1);
  const at::Tensor before = (0.1 * at::randn({4096}, generator)).to(at::kBFloat16);
  const at::Tensor truth = 2e-5 * at::randn({4096}, generator, at::kDouble).sign();
  const auto length_after = [&](const at::Tensor& after) {
    return compare_change({.name = "w",
                           .before = before,
                           .after = after.to(at::kBFloat16),
                           .truth = truth,
                           .noisy = truth})[1];
  };
  const Comparison right = length_after(before + truth);
  EXPECT_TRUE(right.passes());
  EXPECT_LT(right.allowed, 0.25 * right.size);
  for (const double factor : {-1.0, 0.0, 0.7, 1.3, 2.0, 8.0})
    EXPECT_FALSE(length_after(before + factor * truth).passes()) << factor;

  const at::Tensor gaps = (before + truth).abs().log2().floor().exp2() * 0x1p-7;
  for (int draw = 0; draw < 100; ++draw) {  // stochastic rounding
    const at::Tensor chance = at::rand({4096}, generator, at::kDouble);
    EXPECT_TRUE(length_after(((before + truth) / gaps + chance).floor() * gaps).passes());
  }
}

}  // namespace
}  // namespace twinstep
