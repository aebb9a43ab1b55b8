#include "harness/result/result.h"

#include "harness/result/result_json.h"
#include "harness/result/verdict_text.h"
#include "harness/testing/fixtures.h"

namespace twinstep {
namespace {

using namespace testing;

TEST(ExitCodes, TwoComesBeforeOneThenFourFiveAndThree) {
  const std::array order{2, 1, 4, 5, 3, 0};
  for (size_t a = 0; a < order.size(); ++a) {
    for (size_t b = 0; b < order.size(); ++b) {
      EXPECT_EQ(static_cast<int>(more_serious(ExitCode(order[a]), ExitCode(order[b]))),
                order[std::min(a, b)]);
    }
  }
}

TEST(Results, NothingComparedIsAFailure) {
  ScenarioResult result;
  EXPECT_FALSE(result.add_step({.step = 1}, {}));
  EXPECT_EQ(result.verdict(), "fail");
}

TEST(Results, ANanOutweighsEveryOtherErrorAndStaysANumberInJson) {
  ScenarioResult result;
  EXPECT_FALSE(result.add_step(
      {.step = 3}, {{Stage::update, "a", "m", 1e9, 1}, {Stage::update, "b", "m", NAN, 1}}));
  const Json divergence = result_json({result})["scenarios"][0]["first_divergence"];
  EXPECT_EQ(divergence["tensor"], "b");
  EXPECT_GT(divergence["error"].get<double>(), divergence["allowed"].get<double>());
}

TEST(Results, AFailureNamesStepStageTensorErrorAllowanceAndCommand) {
  ScenarioResult result{.name = "mine", .command = "twinstep run mine.toml"};
  Comparison failure{Stage::gradient, "lm_head.weight", "values", 0.5, 0.01, 1, "a hint"};
  failure.simpler = {"one rank", "fp32"};
  result.add_step({.step = 3}, {failure});
  EXPECT_THAT(
      format_results({result}),
      HasSubstr("  step 3, stage gradient, tensor lm_head.weight\n"
                "  values: error 0.5, allowed 0.01 (50 times the allowance), 50% of its size\n"
                "  a hint\n"
                "  next: run with one rank, fp32, and undo those one at a time\n"
                "  repeat: twinstep run mine.toml\n"));
}

}  // namespace
}  // namespace twinstep
