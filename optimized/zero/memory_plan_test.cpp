#include "optimized/zero/memory_plan.h"

#include "harness/testing/thread_ranks.h"

namespace twinstep::optimized {
namespace {

using namespace twinstep::testing;

StateBytes measured(const TrainingSpec& spec) {
  const DocumentList corpus(random_documents(7, 30, spec.model.vocab_size));
  ThreadRanks ranks(spec, corpus, start_from(random_weights(spec.model)));
  ranks.step();
  std::vector<StateBytes> bytes(spec.zero.ranks);
  ranks.on_each([&](RankTrainer& trainer, int rank) { bytes[rank] = trainer.state_bytes(); });
  EXPECT_THAT(bytes, ::testing::Each(bytes[0]));
  return bytes[0];
}

TEST(MemoryPlan, PredictsWhatTheRanksHoldToTheByte) {
  for (const Precision precision : {Precision::fp32, Precision::bf16}) {
    for (int combination = 0; combination < 16; ++combination) {
      TrainingSpec spec = small_training("llama", precision);
      spec.zero = {.ranks = combination < 8 ? 1 : 3,
                   .stage = combination % 4,
                   .offload = combination % 8 >= 4};
      const MemoryPlan plan = plan_memory(spec);
      const StateBytes bytes = measured(spec);
      EXPECT_EQ(plan.device_state, bytes.device) << combination;
      EXPECT_EQ(plan.host_state, bytes.host) << combination;
    }
  }
}

// The figures of the ZeRO paper, with fp32 gradients: 2 + 4 + 12 bytes a parameter.
TEST(MemoryPlan, EachStageShardsOneMorePart) {
  TrainingSpec spec = small_training("llama", Precision::bf16);
  const auto parameters = static_cast<double>(parameter_count(spec.model));
  const std::array expected{18.0, 6 + 12.0 / 4, 2 + 16.0 / 4, 18.0 / 4};
  for (int stage = 0; stage < 4; ++stage) {
    spec.zero = {.ranks = 4, .stage = stage};
    EXPECT_NEAR(static_cast<double>(measured(spec).device) / parameters, expected[stage], 0.01);
  }
}

}  // namespace
}  // namespace twinstep::optimized
