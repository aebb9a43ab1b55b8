#include "harness/timing/time_changes.h"

#include <gmock/gmock.h>

namespace twinstep {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;

TEST(TimeChanges, AStallCountsInTheMeanAndNotInTheMedian) {
  const std::vector<NamedSeconds> steps{{{"a", 1}}, {{"a", 1}, {"b", 3}}, {{"a", 10}}};
  EXPECT_DOUBLE_EQ(mean_of(steps).at("a"), 4);
  EXPECT_EQ(median_of(steps), (NamedSeconds{{"a", 1}, {"b", 0}}));
}

TEST(TimeChanges, LayersStandTogetherUnlessOneHasTheChange) {
  const NamedSeconds base{{"h.0.mlp", 1}, {"h.1.mlp", 1}, {"h.0.fc2", 1}, {"h.1.fc2", 1}};
  const NamedSeconds head{
      {"h.0.mlp", 3}, {"h.1.mlp", 3}, {"h.0.fc2", 1}, {"h.1.fc2", 4}, {"new", 0.5}};
  EXPECT_THAT(changes_of_modules(base, head),
              ElementsAre(FieldsAre("h.*.mlp", 2, 6), FieldsAre("h.1.fc2", 1, 4),
                          FieldsAre("new", 0, 0.5)));
}

}  // namespace
}  // namespace twinstep
