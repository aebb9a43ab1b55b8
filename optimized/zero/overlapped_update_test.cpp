#include "harness/io/sha256.h"
#include "harness/testing/thread_ranks.h"
#include "optimized/zero/update_wait.h"

namespace twinstep::optimized {
namespace {

using namespace twinstep::testing;

// Each step's loss and norm, and the last weights. The third step overflows in fp16.
std::string course_of(const TrainingSpec& spec) {
  const DocumentList corpus(random_documents(14, 30, spec.model.vocab_size));
  ThreadRanks ranks(spec, corpus, start_from(random_weights(spec.model)));
  std::string course;
  for (int64_t step = 1; step <= spec.steps; ++step) {
    if (step == 3 && spec.precision == Precision::fp16)
      ranks.on_each([](RankTrainer& trainer, int) { trainer.overflow_next_step(); });
    const StepSummary summary = ranks.step();
    course += fmt::format("{} {} ", summary.loss.value_or(-1), summary.grad_norm.value_or(-1));
  }
  return course + sha256_of(ranks.weights());
}

TEST(Overlap, ChangesNoBit) {
  int turn = 0;
  for (const int ranks : {1, 3}) {
    for (int stage = 0; stage <= 3; ++stage) {
      TrainingSpec spec =
          small_training(stage % 2 == 0 ? "llama" : "gpt2", static_cast<Precision>(turn++ % 3));
      spec.steps = 5;
      spec.loss_scale.initial = 256;
      spec.optimizer.clip_norm = 0.01;
      spec.zero = {.ranks = ranks, .stage = stage, .offload = true, .overlap = false};
      const std::string expected = course_of(spec);
      spec.zero.overlap = true;
      for (const bool late : {false, true}) {
        spec.zero.late_copies = late;
        EXPECT_EQ(course_of(spec), expected) << ranks << " ranks, stage " << stage;
      }
    }
  }
}

TEST(Overlap, PredictsAWaitBetweenTheFirstBucketAndTheWholeUpdate) {
  TrainingSpec spec = small_training("llama");
  spec.zero = {.offload = true};
  const auto elements = [&](size_t bucket) {
    return static_cast<double>(ShardPlan::piece_size_of(parameter_groups(spec.model)[bucket], 1));
  };
  // The norm and both passes move 48 bytes an element in fp32.
  const UpdateWait slow_device =
      predict_update_wait(spec, parameter_groups(spec.model), {1e12, 1, 1e-9});
  EXPECT_NEAR(slow_device.wait, 48 * elements(0) + 44 * elements(1), 1);
  const UpdateWait fast_device =
      predict_update_wait(spec, parameter_groups(spec.model), {1e12, 1, 1e30});
  EXPECT_NEAR(fast_device.wait, fast_device.update * 44 / 48 + 4 * elements(0), 1);
  EXPECT_GT(predict_update_wait(spec, parameter_groups(spec.model), {0.1, 1, 1e30}).update,
            fast_device.update);
  spec.zero.overlap = false;
  EXPECT_EQ(predict_update_wait(spec, parameter_groups(spec.model), {1e12, 1, 1e-9}).wait,
            slow_device.update);
}

}  // namespace
}  // namespace twinstep::optimized
