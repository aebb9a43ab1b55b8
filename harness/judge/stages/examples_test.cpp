#include "harness/judge/stages/examples.h"

#include <gmock/gmock.h>

namespace twinstep {
namespace {

using ::testing::HasSubstr;

Comparison compare(const std::vector<Example>& head, const std::vector<Example>& base,
                   Precision precision = Precision::fp32) {
  return compare_examples({"head", head}, {"base", base}, precision).comparison;
}

TEST(Examples, OrderRanksAndPaddingDoNotMatter) {
  EXPECT_EQ(compare({{.tokens = {4, 5, 6, 0, 0}, .rank = 1}, {.tokens = {1, 2}}},
                    {{.tokens = {1, 2}}, {.tokens = {4, 5, 6}}})
                .error,
            0);
}

TEST(Examples, ADocumentThatComesTwiceIsNamed) {
  const Comparison found =
      compare({{.tokens = {1, 2}}, {.tokens = {1, 2}, .rank = 1}}, {{.tokens = {1, 2}}});
  EXPECT_EQ(found.error, 1);
  EXPECT_THAT(found.hint, HasSubstr("or not as often: number 2 of 2, on rank 1 (2 tokens: 1 2)"));
}

TEST(Examples, OtherTargetsAndCutsAreTold) {
  EXPECT_THAT(
      compare({{.tokens = {1, 2, 3}, .targets = 2}}, {{.tokens = {1, 2, 3}, .targets = 1}}).hint,
      HasSubstr("the same tokens in both, but 2 targets and 1"));
  EXPECT_THAT(compare({{.tokens = {1, 2, 3}}}, {{.tokens = {1, 2, 3, 4, 5, 6}}}).hint,
              HasSubstr("it was cut"));
}

TEST(Examples, RowsOfNumbersMayDifferByTheirRounding) {
  const std::vector<Example> head{{.size = 8, .sketch = {1, 0.5}}};
  const std::vector<Example> base{{.size = 8, .sketch = {1, 0.502}}};
  EXPECT_EQ(compare(head, base, Precision::bf16).error, 0);
  EXPECT_EQ(compare(head, base).error, 2);
}

}  // namespace
}  // namespace twinstep
