#include "optimized/flops/flop_counter.h"

#include "harness/testing/gpt2.h"
#include "harness/testing/thread_ranks.h"

#include <ATen/record_function.h>

namespace twinstep::optimized {
namespace {

using namespace twinstep::testing;

TEST(FlopCounter, GivesThePublishedFiguresOfGpt2) {
  const Flops flops = FlopCounter(gpt2_124m()).of_document(1024, 1023);
  EXPECT_EQ(parameter_count(gpt2_124m()), 124'439'808);
  EXPECT_EQ(flops.needed.decimal(), "816787901952");
  EXPECT_EQ(flops.six_nd.decimal(), "522584064000");
  EXPECT_EQ(flops.megatron.decimal(), "1087545802752");
  EXPECT_EQ(flops.palm.decimal(), "875690459136");
}

TEST(FlopCounter, TyingTheHeadChangesNoCount) {
  ModelSpec untied = gpt2_124m();
  untied.tied_head = false;
  EXPECT_EQ(FlopCounter(untied).of_document(100, 7), FlopCounter(gpt2_124m()).of_document(100, 7));
}

TEST(FlopCounter, CountsThePairsInsideAWindow) {
  EXPECT_EQ(attended_pairs(5, 2), 1 + 2 + 2 + 2 + 2);
  EXPECT_EQ(attended_pairs(3, 7), 1 + 2 + 3);
  const auto needed = [](const char* window) {
    return FlopCounter(small_model("mistral", window)).of_document(5, 4).needed;
  };
  // Of 15 pairs, 6 fall away in each of 2 layers, at 12 FLOPs for each of 60 query elements.
  EXPECT_EQ(needed(R"({"sliding_window": 2})") + int64_t{6} * 2 * 12 * 60,
            needed(R"({"sliding_window": null})"));
}

TEST(FlopCount, IsExactPastTwoToThe64AndNeverWraps) {
  const FlopCount large = FlopCount(INT64_MAX) * 1'000'000'007 + 5;
  EXPECT_EQ(large.decimal(), "9223372101418380064983430654");
  EXPECT_EQ(FlopCount::parse(large.decimal()), large);
  FlopCount::Digits summed = large.digits();
  for (double& digit : summed) digit *= 1000;
  EXPECT_EQ(FlopCount::from_digits(summed), large * 1000);
  EXPECT_THROW(large * large, InputError);
}

Flops flops_of_a_step(const TrainingSpec& spec, const std::vector<Document>& documents) {
  const DocumentList corpus(documents);
  ThreadRanks ranks(spec, corpus, start_from(random_weights(spec.model)));
  return ranks.step().progress.value_or(Progress{}).flops;
}

int64_t profiled_flops = 0;

// With matmul = "libtorch", LibTorch's profiler hook sees every product outside attention.
// Attention's are 2 forward and 5 backward, each block of 48 queries with the keys up to its end.
TEST(ExecutedFlops, EqualAnOutsideTallyOfTheProducts) {
  const auto hook = at::addThreadLocalCallback(
      at::RecordFunctionCallback([](const at::RecordFunction& call)
                                     -> std::unique_ptr<at::ObserverContext> {
        if (std::string_view(call.name()) == "aten::addmm_") {
          profiled_flops +=
              2 * call.inputs()[0].toTensor().numel() * call.inputs()[1].toTensor().size(1);
        }
        return nullptr;
      }).needsInputs(true));

  TrainingSpec spec = small_training("llama");
  spec.matmul = MatmulLibrary::libtorch;
  spec.batch.micro_batch_tokens = 160;
  const auto documents = random_documents(7, 150, spec.model.vocab_size);
  int64_t pairs = 0;
  for (const Document& document : documents) {
    for (int64_t query = 0; query < document.length(); ++query) {
      pairs += std::min(document.length(), (query / 48 + 1) * 48);
    }
  }
  for (const bool recompute : {false, true}) {
    spec.recompute = recompute;
    profiled_flops = 0;
    const Flops flops = flops_of_a_step(spec, documents);
    const AttentionSpec& each = spec.model.layers[0].attention;
    const int64_t attention = (recompute ? 9 : 7) * pairs * 2 * each.heads * each.head_dim *
                              std::ssize(spec.model.layers);
    EXPECT_EQ(flops.executed.decimal(), std::to_string(profiled_flops + attention));
  }
  at::removeCallback(hook);
}

TEST(ExecutedFlops, CountPaddingWhichNeededDoesNot) {
  TrainingSpec spec = small_training("gpt2");
  spec.batch.micro_batch_tokens = 160;
  const auto documents = random_documents(7, 40, spec.model.vocab_size);
  const Flops packed = flops_of_a_step(spec, documents);
  spec.batch.packing = false;
  const Flops padded = flops_of_a_step(spec, documents);
  EXPECT_EQ(padded.needed, packed.needed);
  EXPECT_GT(padded.executed, packed.executed);
  EXPECT_GT(packed.executed, packed.needed);
}

}  // namespace
}  // namespace twinstep::optimized
