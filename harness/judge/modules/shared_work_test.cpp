#include "harness/judge/modules/shared_work.h"

#include "harness/testing/fixtures.h"

namespace twinstep {
namespace {

using namespace testing;

/// An output of size 1 under 1% of noise, with its errors from its own inputs and from the plain
/// model's.
ModuleMeasure output_of(const std::string& module, double error, double free_error) {
  return {.module = module,
          .error = error,
          .noise = 0.01,
          .size = 1,
          .free_error = free_error,
          .free_noise = 0.01,
          .free_size = 1};
}

std::vector<std::string> modules_left(std::vector<ModuleMeasure> measures) {
  remove_shared_work(measures);
  std::vector<std::string> names;
  names.reserve(measures.size());
  for (const ModuleMeasure& each : measures) names.push_back(each.module.value_or(""));
  return names;
}

TEST(SharedWork, OnlyTheModuleAroundADifferenceAndItsUndoingIsExcused) {
  EXPECT_THAT(modules_left({output_of("block.10.act", 3, 3), output_of("block.1.norm", 3, 3),
                            output_of("block.1.mlp.up", 0.75, 0.01)}),
              ElementsAre("block.10.act"));
}

TEST(SharedWork, NoSizeExcusesFaultsThatNothingUndoes) {
  for (const double error : {0.05, 0.5, 2.0, 1e9}) {
    EXPECT_THAT(modules_left({output_of("a", error, error), output_of("b", error, error)}),
                ElementsAre("a", "b"));
    EXPECT_THAT(modules_left({output_of("a", error, 0)}), ElementsAre("a"));
  }
}

TEST(SharedWork, AnErrorThatHidesInTheWholeModelsNoiseUndoesNothing) {
  EXPECT_THAT(modules_left({output_of("a", 3, 3), output_of("b", 0.05, 0.03)}),
              ElementsAre("a", "b"));
}

}  // namespace
}  // namespace twinstep
