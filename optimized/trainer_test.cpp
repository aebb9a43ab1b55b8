// The optimized trainer under the judge, with its ranks on threads.

#include "optimized/trainer.h"

#include "harness/io/sha256.h"
#include "harness/judge/judge.h"
#include "harness/testing/thread_ranks.h"
#include "optimized/model/activation_plan.h"

namespace twinstep::optimized {
namespace {

using namespace twinstep::testing;

constexpr std::array kPrecisions{Precision::fp32, Precision::bf16, Precision::fp16};

DocumentList corpus_for(const TrainingSpec& spec, int64_t count = 17) {
  return DocumentList(
      random_documents(count, spec.batch.micro_batch_tokens, spec.model.vocab_size, spec.seed));
}

Document without_targets(int64_t length) {
  return {std::vector<int64_t>(length, 3), std::vector<int64_t>(length, kIgnoredLabel)};
}

TEST(OptimizedTrainer, PassesOnEverySimdTarget) {
  for_each_simd_target([] {
    for (const std::string& family : trained_families()) {
      for (const Precision precision : kPrecisions) {
        TrainingSpec spec = small_training(family, precision);
        spec.steps = 1;
        spec.matmul = MatmulLibrary::highway;
        spec.batch = {.documents = 4, .micro_batch_tokens = 160};  // several tiles of attention
        EXPECT_EQ(judge_optimized(spec, corpus_for(spec)), "");
      }
    }
  });
}

TEST(LongOptimizedTrainer, PassesAtEveryStageOffloadRankCountAndPrecision) {
  for (int i = 0; i < 4 * 2 * 4 * 3; ++i) {
    TrainingSpec spec =
        small_training(trained_families()[i % trained_families().size()], kPrecisions[i / 32]);
    spec.seed = i;
    spec.zero = {.ranks = 1 + i / 8 % 4, .stage = i % 4, .offload = i / 4 % 2 == 1};
    EXPECT_EQ(judge_optimized(spec, corpus_for(spec)), "") << "combination " << i;
  }
}

TrainingSpec random_spec(std::mt19937_64& random) {
  const auto coin = [&] { return pick(random, 0, 1) == 1; };
  const std::string family =
      trained_families()[pick(random, 0, std::ssize(trained_families()) - 1)];
  TrainingSpec spec = small_training(family, kPrecisions[pick(random, 0, 2)]);
  spec.seed = pick(random, 0, 1'000'000);
  spec.matmul = coin() ? MatmulLibrary::automatic : MatmulLibrary::libtorch;
  spec.recompute = coin();
  spec.shuffle = coin();
  spec.model.tied_head = coin();
  spec.model.layers.resize(pick(random, 1, 3), spec.model.layers[0]);
  for (LayerSpec& layer : spec.model.layers) {  // features that no family combines so, too
    layer.attention.kv_heads = pick(random, 1, 3);
    layer.attention.qkv_bias = coin();
    layer.attention.out_bias = coin();
    if (coin()) layer.attention.window = pick(random, 1, 60);
    layer.mlp.bias = coin();
    layer.mlp.activation = coin() ? Activation::silu : Activation::gelu_tanh;
  }
  if (coin()) spec.model.padding_token = 5;
  spec.batch = {pick(random, 1, 9), pick(random, 2, 60), coin()};
  spec.objective.weighting = coin() ? Weighting::token : Weighting::sequence;
  spec.objective.label_smoothing = coin() ? 0.1 : 0;
  spec.objective.z_loss = coin() ? 0.01 : 0;
  spec.loss_scale.growth_interval = pick(random, 1, 3);
  spec.optimizer.algorithm = pick(random, 0, 3) == 0 ? Algorithm::adamw : Algorithm::lamb;
  spec.optimizer.variant = static_cast<LambVariant>(pick(random, 0, 3));
  spec.optimizer.schedule = static_cast<Schedule>(pick(random, 0, 2));
  spec.optimizer.warmup_steps = pick(random, 0, 2);
  if (coin()) spec.optimizer.clip_norm.reset();
  spec.zero = {static_cast<int>(pick(random, 1, 4)), static_cast<int>(pick(random, 0, 3)), coin()};
  return spec;
}

TEST(LongOptimizedTrainer, PassesWithRandomOptions) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 60; ++trial) {
    const TrainingSpec spec = random_spec(random);
    EXPECT_EQ(judge_optimized(spec, corpus_for(spec, pick(random, 1, 20))), "")
        << "trial " << trial;
  }
}

TEST(OptimizedTrainer, PassesWithTensorsAndBucketsSmallerThanTheNumberOfRanks) {
  TrainingSpec spec = small_training("llama");
  spec.model = small_model("llama", R"({"vocab_size": 5, "hidden_size": 2, "intermediate_size": 1,
    "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 2,
    "tie_word_embeddings": true})");
  for (int i = 0; i < 8; ++i) {
    spec.zero = {.ranks = 4, .stage = i % 4, .offload = i >= 4};
    EXPECT_EQ(judge_optimized(spec, corpus_for(spec)), "") << i;
  }
}

TEST(OptimizedTrainer, PassesWithWindowsThatEndAroundTheEdgesOfTiles) {
  for (const int64_t window : {1, 2, 47, 48, 49, 63, 64, 65, 113, 159, 160}) {
    TrainingSpec spec = small_training("mistral");
    spec.model = small_model("mistral", fmt::format(R"({{"sliding_window": {}}})", window));
    spec.steps = 1;
    spec.batch = {.documents = 4, .micro_batch_tokens = 160};
    EXPECT_EQ(judge_optimized(spec, corpus_for(spec)), "") << window;
  }
}

TEST(OptimizedTrainer, PassesWithAHeadOfSeveralChunks) {
  TrainingSpec spec = small_training("llama");
  spec.steps = 1;
  spec.model.vocab_size = 40'000;
  spec.model.hidden_size = 8;
  spec.batch = {.documents = 12, .micro_batch_tokens = 2000};
  ASSERT_LT(ActivationPlan(spec).head_rows_at_once(300, 300), 300);
  EXPECT_EQ(judge_optimized(spec, DocumentList(random_documents(12, 120, 40'000))), "");
}

TEST(OptimizedTrainer, TheLastBlockLeavesOutRowsWithoutATarget) {
  const auto with_targets = [](int64_t count) {
    Document document = without_targets(40);
    for (int64_t i = 1; i <= count; ++i) document.labels[7 * i] = document.input_ids[7 * i] = i;
    return DocumentList({document});
  };
  for (const std::string& family : trained_families()) {
    TrainingSpec spec = small_training(family);
    spec.steps = 1;
    spec.batch = {.documents = 1, .micro_batch_tokens = 40};
    const auto executed = [&](int64_t targets) {
      const DocumentList corpus = with_targets(targets);
      ThreadRanks ranks(spec, corpus, start_from(random_weights(spec.model)));
      return ranks.step().progress.value_or(Progress{}).flops.executed;
    };
    const LayerSpec& last = spec.model.layers.back();
    const int64_t columns = last.attention.heads * last.attention.head_dim +
                            (last.mlp.gated ? 3 : 2) * last.mlp.size + spec.model.vocab_size;
    EXPECT_EQ(executed(5), executed(4) + 6 * spec.model.hidden_size * columns) << family;
    for (const bool recompute : {false, true}) {
      spec.recompute = recompute;
      EXPECT_EQ(judge_optimized(spec, with_targets(5)), "") << family;
    }
  }
}

TEST(OptimizedTrainer, HandlesMicroBatchesAndStepsWithoutTargetsAndIdleRanks) {
  const auto real = random_documents(3, 30, 53, 5);
  // Step 1 has a micro-batch without a target, step 2 has none at all, and step 3 is short.
  const DocumentList corpus({real[0],
                             without_targets(40),
                             real[1],
                             without_targets(9),
                             without_targets(1),
                             {{4}, {4}},
                             real[2]});
  for (int stage = 0; stage <= 3; ++stage) {
    TrainingSpec spec = small_training("gpt2");
    spec.steps = 4;
    spec.batch.documents = 3;
    spec.optimizer.schedule = Schedule::linear;
    spec.zero = {.ranks = 2, .stage = stage, .offload = stage % 2 == 1};
    EXPECT_EQ(judge_optimized(spec, corpus), "");

    ThreadRanks ranks(spec, corpus, start_from(random_weights(spec.model)));
    ranks.step();
    const std::string before = sha256_of(ranks.weights());
    const StepSummary skipped = ranks.step();
    EXPECT_EQ(skipped.outcome, Outcome::no_targets);
    EXPECT_EQ(sha256_of(ranks.weights()), before);
    EXPECT_EQ(ranks.step().lr, skipped.lr);
  }
}

TEST(OptimizedTrainer, AnOverflowOnOneRankSkipsTheStepOnAll) {
  for (int i = 0; i < 8; ++i) {
    TrainingSpec spec = small_training("llama", Precision::fp16);
    spec.optimizer.schedule = Schedule::cosine;
    spec.zero = {.ranks = 3, .stage = i % 4, .offload = i >= 4};
    const DocumentList corpus = corpus_for(spec);
    const TensorMap weights = random_weights(spec.model);
    ThreadRanks ranks(spec, corpus, start_from(weights));
    Judge judge(Script{spec, &corpus, weights, {2}});
    for (int step = 1; step <= 3; ++step) {
      ranks.on_each([&](RankTrainer& trainer, int rank) {
        if (step == 2 && rank == 2) trainer.overflow_next_step();
      });
      EXPECT_EQ(failures(judge.judge(ranks.recorded_step())), "");
    }
    ranks.on_each([](RankTrainer& trainer, int) {
      EXPECT_EQ(trainer.progress().updates, 2);
      EXPECT_EQ(trainer.progress().loss_scale, 512);
    });
  }
}

TEST(OptimizedTrainer, ComesDownFromALossScaleThatReallyOverflows) {
  TrainingSpec spec = small_training("gpt2", Precision::fp16);
  spec.steps = 14;
  spec.loss_scale.initial = 0x1p28;
  const DocumentList corpus = corpus_for(spec);
  EXPECT_EQ(judge_optimized(spec, corpus), "");

  ThreadRanks ranks(spec, corpus, start_from(random_weights(spec.model)));
  EXPECT_EQ(ranks.step().outcome, Outcome::overflow);
  for (int step = 2; step < spec.steps; ++step) ranks.step();
  EXPECT_GT(ranks.step().progress.value_or(Progress{}).updates, 0);
}

TEST(OptimizedTrainer, EndsOnTheSameBitsRecordedRecomputedOrOffloaded) {
  const auto last_weights = [](bool recorded, bool recompute, bool offload) {
    TrainingSpec spec = small_training("llama", Precision::bf16);
    spec.recompute = recompute;
    spec.zero = {.ranks = 3, .stage = 2, .offload = offload};
    const DocumentList corpus = corpus_for(spec);
    ThreadRanks ranks(spec, corpus, start_from(random_weights(spec.model)));
    for (int64_t step = 0; step < spec.steps; ++step) {
      if (recorded) {
        ranks.recorded_step();
      } else {
        ranks.step();
      }
    }
    return sha256_of(ranks.weights());
  };
  const std::string plain = last_weights(false, false, false);
  EXPECT_EQ(last_weights(true, false, false), plain);
  EXPECT_EQ(last_weights(false, true, false), plain);
  EXPECT_EQ(last_weights(false, false, true), plain);
}

}  // namespace
}  // namespace twinstep::optimized
