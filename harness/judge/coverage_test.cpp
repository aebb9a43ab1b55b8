#include "harness/judge/coverage.h"

#include "harness/result/result.h"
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
  coverage.leave_out("b", 21);
  coverage.add_step({of_gradient("a", 0, 220)});
  EXPECT_DOUBLE_EQ(coverage.assurance().resolution[Stage::gradient], 21.0 / 221);
  EXPECT_THAT(coverage.assurance().not_checked, Contains("gradient/b"));

  coverage.leave_out("b", 23);
  coverage.add_step({of_gradient("a", 0, 220)});
  EXPECT_THAT(coverage.assurance().reasons[Stage::gradient], HasSubstr("no oracle covers b"));
}

TEST(Coverage, ASampledStepIsAsCoarseAsItsCoarsestLink) {
  Coverage coverage;
  coverage.add_step({of_gradient("a", 0.01, 1)});
  for (int i = 0; i < 9; ++i) coverage.see_link(of_gradient("b", 0.25, 1));
  coverage.see_link(of_gradient("c", 0.75, 1));
  EXPECT_DOUBLE_EQ(coverage.assurance().resolution[Stage::gradient], 0.25);
  EXPECT_THAT(coverage.assurance().not_checked, Contains("gradient/c"));

  coverage.see_link(of_gradient("d", 0.75, 1));
  EXPECT_THAT(coverage.assurance().reasons[Stage::gradient], HasSubstr("2 of the 11 results"));
}

/// Of steps that agree.
std::string verdict_after(const std::vector<Comparisons>& steps, const Demands& demands = {}) {
  ScenarioResult result{.assurance = assurance_after(steps)};
  result.meet(demands);
  return result.verdict();
}

Comparison of_update(const std::string& tensor, double allowed, double size) {
  return {Stage::update, tensor, "length", 0, allowed, size};
}

TEST(Coverage, NothingPassesAtAResolutionAboveHalf) {
  Comparison offset = of_gradient("a", 0.4, 1);
  offset.error = 0.09;
  EXPECT_EQ(verdict_after({{offset}}), "pass");
  offset.error = 0.11;
  EXPECT_EQ(verdict_after({{offset}}), "incomplete");
  EXPECT_EQ(verdict_after({{of_gradient("a", 0.01, 1)}, {offset}}), "incomplete");
  EXPECT_EQ(verdict_after({{of_update("a", 2, 1)}}), "incomplete");

  const Comparisons only_the_update{offset, of_update("a", 0.01, 1)};
  EXPECT_EQ(verdict_after({only_the_update}, {.required = {{Stage::update}}}), "pass");
  EXPECT_THAT(assurance_after({only_the_update}).checked, ElementsAre(Stage::update));
}

TEST(Coverage, NothingPassesWhereUndecidedTensorsHoldOverATenth) {
  for (const auto of : {of_gradient, of_update}) {
    EXPECT_EQ(verdict_after({{of("a", 0, 1), of("b", 0.06, 0.09)}}), "pass");
    EXPECT_EQ(verdict_after({{of("a", 0, 1), of("b", 0.06, 0.11)}}), "incomplete");
    // A step that is too coarse counts by its size.
    EXPECT_EQ(verdict_after({{of("a", 1, 0.01)}, {of("a", 0, 1)}}), "pass");
    EXPECT_EQ(verdict_after({{of("a", 0, 0.01), of("b", 1, 0.01)}, {of("a", 0, 1)}}), "pass");
    EXPECT_EQ(verdict_after({{of("a", 1, 0.11)}, {of("a", 0, 1)}}), "incomplete");
  }
}

TEST(Coverage, ABackwardThatIsCheckedTooCoarselyIsNoPass) {
  Coverage coverage;
  coverage.coarsen("gradient of argument 1 of Kernel", 0.6);
  coverage.add_step({of_gradient("a", 0.01, 1)});
  EXPECT_THAT(coverage.assurance().reasons[Stage::gradient], HasSubstr("of Kernel"));
}

TEST(Coverage, ATruthThatIsNotFiniteDecidesNothing) {
  for (const double broken : {NAN, INFINITY}) {
    Comparisons step{of_update("a", 0.01, 1), of_update("b", broken, 1), of_update("c", 1, broken)};
    step[1].error = step[2].error = broken;
    step = where_truth_is_finite(step);
    EXPECT_TRUE(all_pass(step));
    EXPECT_EQ(verdict_after({step}), "incomplete");
    EXPECT_THAT(assurance_after({step}).reasons[Stage::update], HasSubstr("not finite"));
  }
  EXPECT_FALSE(all_pass(where_truth_is_finite({{Stage::update, "a", "length", NAN, 0.01, 1}})));
}

TEST(Coverage, OnlyAGradientThatCouldHaveFailedIsCalledRight) {
  EXPECT_TRUE(vouch_for_gradient({of_gradient("a", 0.01, 1)}));
  EXPECT_FALSE(vouch_for_gradient({of_gradient("a", 0.01, 1), of_gradient("b", 0.2, 0.3)}));
  EXPECT_FALSE(vouch_for_gradient({}));
}

}  // namespace
}  // namespace twinstep
