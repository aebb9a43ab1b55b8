#include "optimized/accumulation/micro_batch_stream.h"

#include "harness/testing/fixtures.h"

namespace twinstep::optimized {
namespace {

using namespace twinstep::testing;

// For each micro-batch of a rank: its rows, and its mark.
std::vector<std::string> outline(int stage, int rank) {
  const Document document{std::vector<int64_t>(30, 1), std::vector<int64_t>(30, 1)};
  const TrainingSpec spec{.model = small_model("llama"),
                          .batch = {.micro_batch_tokens = 40, .share_prefixes = false},
                          .zero = {.ranks = 2, .stage = stage}};
  MicroBatchStream stream({document, document, document}, spec, rank);
  std::vector<std::string> batches;
  while (const auto batch = stream.next()) {
    batches.push_back(fmt::format("{}{}", batch->tokens.size(), batch->last ? " last" : ""));
  }
  return batches;
}

TEST(MicroBatchStream, YieldsWhatThePackerDoesAndMarksTheLast) {
  EXPECT_THAT(outline(1, 0), ElementsAre("30", "30 last"));
  EXPECT_THAT(outline(1, 1), ElementsAre("30 last"));
}

TEST(MicroBatchStream, EvensTheRanksOutWhereEveryMicroBatchHasCollectives) {
  EXPECT_THAT(outline(2, 1), ElementsAre("30", "0 last"));
}

}  // namespace
}  // namespace twinstep::optimized
