#include "harness/input/trace/released_changes.h"

#include "reference/optimizers/optimizer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <gtest/gtest.h>

namespace twinstep {
namespace {

TensorMap stored_gradient() {
  return {{"a", at::arange(40, at::kFloat).sin()}, {"b", at::arange(24, at::kFloat).cos()}};
}

template <typename Edit>
GradientChange migrated_change(const Edit& edit) {
  TensorMap after = stored_gradient();
  for (auto& [name, tensor] : after) tensor = edit(tensor);
  const auto changes = infer_changes(stored_gradient(), after, stored_gradient(), 1);
  EXPECT_EQ(changes.size(), 1);
  return changes.at(0);
}

TEST(ReleasedChanges, ARoundFactorIsAConstant) {
  const GradientChange change = migrated_change([](const at::Tensor& g) { return g / 3; });
  EXPECT_EQ(change.kind, ChangeKind::constant);
  EXPECT_NEAR(change.factor, 1.0 / 3, 1e-6);
}

TEST(ReleasedChanges, AGradientOfZeroHasTheOthersFactor) {
  TensorMap before = stored_gradient();
  before["b"].zero_();
  const TensorMap after{{"a", before["a"] / 13}, {"b", before["b"]}};
  EXPECT_EQ(infer_changes(before, after, stored_gradient(), 1).at(0).parameters,
            (std::vector<std::string>{"a", "b"}));
}

TEST(ReleasedChanges, ARoundNormOrALimitIsClipping) {
  const double factor = 0.5 / reference::global_norm(stored_gradient());
  EXPECT_EQ(migrated_change([&](const at::Tensor& g) { return g * factor; }).kind,
            ChangeKind::clipping);
  EXPECT_EQ(migrated_change([](const at::Tensor& g) { return g.clamp(-0.3, 0.3); }).kind,
            ChangeKind::clipping);
}

TEST(ReleasedChanges, AnyOtherChangeStaysUnexplained) {
  EXPECT_EQ(migrated_change([](const at::Tensor& g) { return g - 0.1; }).kind, ChangeKind::unseen);
}

}  // namespace
}  // namespace twinstep
