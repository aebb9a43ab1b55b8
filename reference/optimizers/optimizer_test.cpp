#include "reference/optimizers/optimizer.h"

#include "harness/testing/fixtures.h"

#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>

namespace twinstep::reference {
namespace {

// With a negligible eps, a first Adam step is the gradient's sign: (1, -1) here.
TensorStep first_step(OptimizerSpec spec, const std::vector<double>& w) {
  spec.eps = 1e-30;
  spec.beta1 = 0.5;
  spec.beta2 = 0.99;
  return step_tensor(spec, "w", 1, 0.1, at::tensor(w), at::tensor({2.0, -7.0}),
                     first_slots(spec, at::tensor(w)));
}

double first_change(const TensorStep& step) { return step.change[0].item<double>(); }

TEST(ReferenceOptimizer, EachVariantByHand) {
  using enum LambVariant;
  const double ratio = 5 / std::sqrt(2);  // |(3, 4)| / |(1, -1)|
  EXPECT_NEAR(first_change(first_step({.variant = optax}, {3, 4})), -0.1 * ratio, 1e-12);
  EXPECT_NEAR(first_change(first_step({.variant = apex}, {3, 4})), -0.1, 1e-12);
  // u = (1.3, -0.6)
  EXPECT_NEAR(first_change(first_step({.variant = apex, .weight_decay = 0.1}, {3, 4})),
              -0.1 * 5 / std::hypot(1.3, 0.6) * 1.3, 1e-12);
  // Uncorrected, u = 0.5 / 0.1 * (1, -1), and the rate is 0.1 * 0.1 / 0.5.
  EXPECT_NEAR(first_change(first_step({.variant = colossalai}, {3, 4})), -0.02 * ratio, 1e-12);
  EXPECT_NEAR(first_change(first_step({.variant = deepspeed}, {300, 400})), -0.02 * 10 * 5, 1e-12);
  EXPECT_NEAR(first_change(first_step({.variant = deepspeed}, {0.003, 0.004})), -0.02 * 0.01 * 5,
              1e-12);
  EXPECT_NEAR(
      first_change(first_step({.algorithm = Algorithm::adamw, .weight_decay = 0.1}, {3, 4})), -0.13,
      1e-12);
}

TEST(ReferenceOptimizer, ATensorOfZerosStillMoves) {
  EXPECT_NEAR(first_change(first_step({}, {0, 0})), -0.1, 1e-12);
}

TEST(ReferenceOptimizer, SchedulesAreThoseOfTransformers) {
  const auto rates = [](Schedule schedule) {
    std::vector<double> all(6);
    for (int64_t done = 0; done < 6; ++done) {
      all[done] = learning_rate({.lr = 1, .schedule = schedule, .warmup_steps = 2}, done, 6);
    }
    return all;
  };
  const auto near = [](const std::vector<double>& expected) {
    return ::testing::Pointwise(::testing::DoubleNear(1e-6), expected);
  };
  EXPECT_THAT(rates(Schedule::constant), near({0, 0.5, 1, 1, 1, 1}));
  EXPECT_THAT(rates(Schedule::linear), near({0, 0.5, 1, 0.75, 0.5, 0.25}));
  EXPECT_THAT(rates(Schedule::cosine), near({0, 0.5, 1, 0.853553, 0.5, 0.146447}));
}

TEST(ReferenceOptimizer, NormsOfLargeTensorsAreAccurate) {
  EXPECT_NEAR(l2_norm(at::full({1 << 22}, 0.7F)), 2048 * static_cast<double>(0.7F), 1e-6);
}

}  // namespace
}  // namespace twinstep::reference
