#include "harness/judge/coverage.h"

#include "harness/testing/fixtures.h"

namespace twinstep {
namespace {

using namespace testing;

Assurance assurance_after(const std::vector<Comparisons>& steps) {
  Coverage coverage;
  for (const Comparisons& step : steps) coverage.add_step(step);
  return coverage.assurance();
}

Comparison of_gradient(const std::string& tensor, double allowed, double size) {
  return {Stage::gradient, tensor, "values", 0, allowed, size};
}

TEST(Coverage, AStageCountsOnlyIfAComparisonCouldHaveFailed) {
  EXPECT_THAT(assurance_after({{of_gradient("a", 1, 3)}}).checked, ElementsAre(Stage::gradient));
  EXPECT_THAT(assurance_after({{of_gradient("a", 1, 2)}}).reasons[Stage::gradient],
              HasSubstr("lost in the rounding noise"));
  EXPECT_THAT(assurance_after({{of_gradient("a", 0, 0)}}).reasons[Stage::gradient],
              HasSubstr("all labels are masked"));
  const Comparisons at_rate_zero{{Stage::update, "a", "m", 0, 1e-6, 1},
                                 {Stage::update, "a", "length", 0, 1e-6, 0}};
  EXPECT_THAT(assurance_after({at_rate_zero}).reasons[Stage::update], HasSubstr("a rate of 0"));
}

TEST(Coverage, TheResolutionIsThatOfTheCoarsestStepThatDecided) {
  const Comparisons fine{of_gradient("a", 0.03, 3), of_gradient("b", 0.04, 4)};
  const Comparisons coarse{of_gradient("a", 0.3, 3), of_gradient("b", 0.4, 4)};
  const Comparisons empty{of_gradient("a", 0, 0), of_gradient("b", 0, 0)};
  EXPECT_DOUBLE_EQ(assurance_after({fine}).resolution[Stage::gradient], 0.01);
  EXPECT_DOUBLE_EQ(assurance_after({fine, coarse, empty}).resolution[Stage::gradient], 0.1);
}

TEST(Coverage, ATensorThatWasLeftOutCountsWithItsWholeSize) {
  Coverage coverage;
  coverage.leave_undecided(Stage::gradient, "b", 3);
  coverage.add_step({of_gradient("a", 0, 4)});
  EXPECT_DOUBLE_EQ(coverage.assurance().resolution[Stage::gradient], 0.6);
  EXPECT_THAT(coverage.assurance().not_checked, Contains("gradient/b"));
}

}  // namespace
}  // namespace twinstep
