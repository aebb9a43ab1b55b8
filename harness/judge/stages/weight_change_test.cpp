#include "harness/judge/stages/weight_change.h"

#include "harness/testing/fixtures.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>
#include <ATen/ops/rand.h>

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

}  // namespace
}  // namespace twinstep
