#include "harness/input/scenario/scenario.h"

#include "harness/input/scenario/first_weights.h"
#include "harness/io/safetensors.h"
#include "harness/io/sha256.h"
#include "harness/spec/families/model_config.h"
#include "harness/testing/fixtures.h"

namespace twinstep {
namespace {

using namespace testing;

class Scenarios : public ::testing::Test {
 protected:
  Scenario load(const std::string& text, const std::vector<std::string>& overrides = {}) const {
    return load_scenario(scratch.write("s.toml", text), overrides);
  }
  std::string error(const std::string& text, const std::vector<std::string>& overrides = {}) const {
    return input_error([&] { load(text, overrides); });
  }

  Scratch scratch;
};

TEST_F(Scenarios, DataRulesStillOpensAndChangesNothing) {
  const Json plain = scenario_json(load(""));
  Json stored = plain;
  stored["data"]["rules"] = "release-0.2";
  for (const Scenario& scenario :
       {load("data.rules = 'release-0.2'"), load("", {"data.rules=current"}),
        scenario_from_json(stored, "stored")}) {
    EXPECT_EQ(scenario_json(scenario), plain);
    EXPECT_THAT(scenario.notices, ElementsAre(HasSubstr("data.rules is ignored")));
  }
}

TEST_F(Scenarios, AnEmptyFileHasTheDocumentedDefaults) {
  Json resolved = scenario_json(load(""));
  EXPECT_EQ(resolved["model"]["hidden_size"], 64);
  resolved.erase("model");
  EXPECT_EQ(resolved, Json::parse(R"({
    "description": "", "seed": 1, "steps": 4, "precision": "fp32", "device": "cpu", "matmul": "auto",
    "fused_kernels": true, "fused_optimizer": true, "recompute": false,
    "data": {"prompt_field": "prompt", "completion_field": "completion", "shuffle": false,
             "max_length": 1024, "overlong": "split", "masking": "prompts"},
    "batch": {"documents": 16, "micro_batch_tokens": 1024, "packing": true, "share_prefixes": true},
    "loss": {"weighting": "token", "initial_scale": 65536, "growth_interval": 2000},
    "optimizer": {"name": "lamb", "variant": "optax", "lr": 1e-3, "schedule": "constant",
                  "warmup_steps": 0, "betas": [0.9, 0.999], "eps": 1e-6, "weight_decay": 0, "no_decay": []},
    "zero": {"ranks": 1, "stage": 0, "offload": false, "overlap": true, "late_copies": false,
             "stall_seconds": 20, "timeout_seconds": 600},
    "checkpoint": {"keep": 2}, "events": [], "expect": {}})"));
}

TEST_F(Scenarios, EveryShippedOneLoadsAndSurvivesItsResolvedForm) {
  int count = 0;
  for (const Path& file :
       std::filesystem::recursive_directory_iterator(Path(TWINSTEP_SOURCE_DIR) / "scenarios")) {
    if (file.extension() != ".toml") continue;
    if (read_text(file).find("[model]\nname =") != std::string::npos) continue;  // from the hub
    const Scenario scenario = load_scenario(file);
    EXPECT_THAT(scenario.notices, IsEmpty()) << file;
    EXPECT_EQ(scenario_json(scenario_from_json(scenario_json(scenario), "")),
              scenario_json(scenario))
        << file;
    ++count;
  }
  EXPECT_GT(count, 0);
}

TEST_F(Scenarios, SetTakesTomlValuesAndBareStrings) {
  const TrainingSpec training =
      load("\xEF\xBB\xBFsteps = 2\r\n",
           {"steps=1e3", "precision=BFloat16", "optimizer.betas=[0.5, 0]", "optimizer.lr = 1",
            "zero={ranks=3}", "model.num_hidden_layers=5"})
          .training;
  EXPECT_EQ(training.steps, 1000);
  EXPECT_EQ(training.precision, Precision::bf16);
  EXPECT_EQ(training.optimizer.beta2, 0);
  EXPECT_EQ(training.optimizer.lr, 1);
  EXPECT_EQ(training.zero.ranks, 3);
  EXPECT_EQ(training.model.layers.size(), 5);
  EXPECT_EQ(training.model.hidden_size, 64) << "still the tiny Llama";
}

TEST_F(Scenarios, PathsAreRelativeToTheFileOrWithSetToTheWorkingFolder) {
  const Path data = scratch.write("train.jsonl", "");
  EXPECT_EQ(load("data.path = 'train.jsonl'").data.path, data);
  EXPECT_THAT(error("", {"data.path=train.jsonl"}),
              HasSubstr("names \"train.jsonl\", which does not exist"));
}

TEST_F(Scenarios, AnErrorNamesTheFileTheLineTheKeyAndTheFix) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"\nsteps = ", "s.toml:2: not valid TOML"},
      {"\n\nstep = 3", "s.toml:3: step is not a known key; did you mean steps?"},
      {"[batch]\nlr = 3", "s.toml:2: batch.lr is not a known key; did you mean optimizer.lr?"},
      {"[optimiser]", "did you mean optimizer?"},
      {"[zero]\nworld = 2", "The keys here are late_copies, offload, overlap, ranks"},
      {"steps = 2.5", "steps is 2.5; it must be a whole number from 1"},
      {"precision = 'int8'", "it must be one of fp32, bf16, fp16"},
      {"zero = 3", "zero is 3; it must be a table"},
      {"zero.stage = 4", "from 0 to 3"},
      {"optimizer.lr = nan", "optimizer.lr is nan; it must be a finite number"},
      {"optimizer.betas = [0.9]", "two numbers"},
      {"optimizer.betas = [0.9, 1]", "below 1"},
      {"optimizer.no_decay = '*.bias'", "an array of strings"},
      {"data.max_length = 600\nbatch.micro_batch_tokens = 500", "at most batch.micro_batch_tokens"},
      {"data.min_length = 2000", "from 1 to 1024"},
      {"data.min_length = 9\ndata.path = 's.toml'", "is for seeded documents"},
      {"[[events]]\ndo = 'restart'", "events.1.after_step is missing"},
      {"[[events]]\ndo = 'kill'\nafter_step = 1\nrank = 1", "s.toml:4: events.1.rank is 1"},
      {"[[events]]\ndo = 'overflow'\nafter_step = 1", "needs a loss scale"},
      {"model.hiden_size = 8", "did you mean model.hidden_size?"},
      {"model.model_type = 'mamba'", "model.model_type is \"mamba\""},
      {"model.hidden_act = 'gelu'", "model.hidden_act is \"gelu\", which is not implemented"},
      {"model.rope_scaling = {rope_type = 'dynamic'}",
       "model.rope_scaling.rope_type is \"dynamic\""},
      {"model.rope_scaling = {rope_type = 'yarn'}", "model.rope_scaling.factor is missing"},
      {"model.is_causal = false", "model.is_causal is false"},
      {"model.model_type = 'mixtral'", "\"mixtral\", a mixture of experts"},
      {"model = {model_type = 'gemma3_text', final_logit_softcapping = 30}",
       "final_logit_softcapping is 30"},
      {"loss.label_smoothing = 1", "below 1"},
      {"timed = false\nexpect.min_speedup = 2", "needs a timing"},
      {"model.sliding_window = 8", "model.sliding_window is not implemented"},
      {"model.num_key_value_heads = 5", "a divisor of num_attention_heads"},
      {"model = {model_type = 'gpt2', scale_attn_weights = false}",
       "model.scale_attn_weights is false"},
      {"model = {model_type = 'gpt2', n_head = 7}", "must divide n_embd"}};
  for (const auto& [text, message] : cases) EXPECT_THAT(error(text), HasSubstr(message));
  EXPECT_THAT(error("", {"zero.rank=2"}), HasSubstr("with --set: zero.rank is not a known key"));
  EXPECT_THAT(error("", {"ranks"}), HasSubstr("KEY=VALUE"));
}

TEST_F(Scenarios, DropoutAndIdleGlobsGetANotice) {
  EXPECT_THAT(
      load("model.model_type = 'gpt2'\noptimizer.no_decay = ['bias']").notices,
      ElementsAre(HasSubstr("attn_pdrop = 0.1"), HasSubstr("\"bias\" matches no parameter")));
}

TEST_F(Scenarios, AModelFolderGivesTheConfigAndTheWeights) {
  const ModelSpec model = small_model("gpt2");
  Json config = model_config_json(model);
  config.update(
      {{"architectures", {"GPT2LMHeadModel"}}, {"n_ctx", 1024}, {"rope_interleaved", false}});
  scratch.write("m/config.json", to_text(config));
  const TensorMap weights = random_weights(model);
  write_safetensors(scratch.path() / "m/model.safetensors", with_prefix(weights, "transformer."));
  EXPECT_EQ(sha256_of(all_weights(model, first_weights(load("model.path = 'm'")))),
            sha256_of(weights));

  const Scenario wider = load("model = {path = 'm', n_inner = 46}");
  EXPECT_THAT(input_error([&] { all_weights(wider.training.model, first_weights(wider)); }),
              HasSubstr("c_fc.weight has shape [36, 45]"));
}

TEST_F(Scenarios, AStoredHeadMustEqualTheEmbeddingThatItIsTiedTo) {
  const ModelSpec model = small_model("llama", R"({"tie_word_embeddings": true})");
  scratch.write("m/config.json", model.config);
  const TensorMap weights = random_weights(model);
  const auto read_back = [&](const TensorMap& stored) {
    write_safetensors(scratch.path() / "m/model.safetensors", stored);
    return sha256_of(all_weights(model, first_weights(load("model.path = 'm'"))));
  };
  TensorMap stored = weights;
  stored["lm_head.weight"] = weights.at("model.embed_tokens.weight").clone();
  EXPECT_EQ(read_back(stored), sha256_of(weights));

  TensorMap head_only = stored;
  head_only.erase("model.embed_tokens.weight");
  EXPECT_EQ(read_back(head_only), sha256_of(weights));

  stored["lm_head.weight"][3][4] = 7;
  EXPECT_THAT(input_error([&] { read_back(stored); }), HasSubstr("lm_head.weight differs from"));
}

TEST_F(Scenarios, SeededWeightsFollowTheSeedAndTheInitializerRange) {
  const auto weights = [&](const std::string& text) {
    return all_weights(load(text).training.model, first_weights(load(text)));
  };
  EXPECT_EQ(sha256_of(weights("")), sha256_of(weights("zero.ranks = 2")));
  EXPECT_NE(sha256_of(weights("")), sha256_of(weights("seed = 2")));
  EXPECT_NEAR(weights("").at("lm_head.weight").std().item<double>(), 0.02, 0.001);
}

}  // namespace
}  // namespace twinstep
