#include "harness/input/scenario/training_config.h"
#include "harness/io/safetensors.h"
#include "harness/spec/families/model_config.h"
#include "harness/testing/program.h"
#include "reference/trainer.h"

#include <ATen/TensorOperators.h>

namespace twinstep {
namespace {

using namespace testing;

TEST(Check, GivesEveryVerdictOnTracesFromOtherLibraries) {
  TWINSTEP_NEEDS_SHARED();
  std::istringstream table(read_text(shared_folder() / "traces/expected.tsv"));
  std::string line;
  std::getline(table, line);
  int count = 0;
  for (; std::getline(table, line); ++count) {
    std::istringstream cells(line);
    std::string name;
    std::string verdict;
    int step = 0;
    std::string stages;
    cells >> name >> verdict >> step >> stages;
    const Ending ending = run_program({"check", shared_folder() / "traces" / name});
    EXPECT_EQ(ending.json["verdict"], verdict) << ending.out;
    EXPECT_EQ(ending.exit_code, verdict == "pass" ? 0 : 1) << name;
    if (verdict == "pass") continue;
    const Json& divergence = ending.scenario()["first_divergence"];
    EXPECT_EQ(divergence["step"], step) << name;
    EXPECT_THAT(divergence["stage"].get<std::string>(), ::testing::MatchesRegex(stages)) << name;
  }
  EXPECT_GT(count, 0);
}

/// Two steps of the reference trainer, as a trace that a test may change before it is checked.
class OwnTrace : public ::testing::Test {
 protected:
  OwnTrace() {
    const TrainingSpec spec = small_training("gpt2");
    header = {{"format", "twinstep-trace/1"},
              {"precision", "fp32"},
              {"model", model_config_json(spec.model)},
              {"optimizer", optimizer_json(spec.optimizer)}};
    const DocumentList corpus(random_documents(14, 20, spec.model.vocab_size));
    reference::PlainTrainer trainer(spec, corpus, random_weights(spec.model), at::kFloat);
    for (size_t i = 0; i < steps.size(); ++i) {
      const StepRecord record = trainer.recorded_step();
      steps[i] = {{"lr", record.summary.lr}, {"loss", record.summary.loss.value_or(0)}};
      for (const Document& document : record.documents) {
        steps[i]["documents"].push_back(
            {{"input_ids", document.input_ids}, {"labels", document.labels}});
      }
      add_with_prefix(tensors[i], "weights/", record.before.weights);
      add_with_prefix(tensors[i], "grad/", record.gradient);
      add_with_prefix(tensors[i], "updated/", record.after.weights);
      add_with_prefix(tensors[i], "m/", record.after.slot("m"));
    }
  }

  void write() const {
    scratch.write("trace.json", to_text(header));
    for (size_t i = 0; i < steps.size(); ++i) {
      scratch.write(fmt::format("step-{:06}.json", i + 1), to_text(steps[i]));
      write_safetensors(scratch.path() / fmt::format("step-{:06}.safetensors", i + 1), tensors[i]);
    }
  }
  Ending check() const { return run_program({"check", scratch.path()}); }
  Ending write_and_check() const {
    write();
    return check();
  }

  static void expect_failure(const Ending& ending, int step, const std::string& stage) {
    ASSERT_EQ(ending.exit_code, 1) << ending.err;
    EXPECT_EQ(ending.scenario()["first_divergence"]["step"], step);
    EXPECT_EQ(ending.scenario()["first_divergence"]["stage"], stage);
  }
  static void expect_bad_input(const Ending& ending, const std::string& message) {
    EXPECT_EQ(ending.exit_code, 2);
    EXPECT_THAT(ending.err, HasSubstr(message));
  }

  Scratch scratch;
  Json header;
  std::array<Json, 2> steps;
  std::array<TensorMap, 2> tensors;
};

TEST_F(OwnTrace, PassesAndSaysWhatItCannotVouchFor) {
  const Ending ending = write_and_check();
  ASSERT_EQ(ending.exit_code, 0) << ending.out << ending.err;
  EXPECT_EQ(ending.scenario()["not_checked"], Json({"data", "grad_norm", "counters", "state"}));
  EXPECT_EQ(ending.scenario()["counts"]["documents"], 14);
}

TEST_F(OwnTrace, ADocumentsOtherFieldsChangeNothingButPaddingIsRefused) {
  std::string dataset;
  for (Json& step : steps) {
    for (Json& document : step["documents"]) {
      document.update({{"completion_mask", {0}}, {"attention_mask", {1, 2}}, {"label", 0}});
      dataset += to_text(document) + "\n";
    }
  }
  scratch.write("dataset.jsonl", dataset);
  const Ending ending = write_and_check();
  ASSERT_EQ(ending.exit_code, 0) << ending.out << ending.err;
  EXPECT_THAT(ending.scenario()["not_checked"], Not(Contains("data")));
  steps[0]["documents"][0]["attention_mask"] = {1, 0};
  expect_bad_input(write_and_check(), "attention_mask marks padding");
}

TEST_F(OwnTrace, WithoutDocumentsOnlyTheOptimizerIsChecked) {
  for (Json& step : steps) step.erase("documents");
  const Json not_checked = write_and_check().scenario()["not_checked"];
  EXPECT_THAT(not_checked, AllOf(Contains("loss"), Contains("gradient"), Not(Contains("update"))));
  steps[1]["lr"] = 0.0101;
  expect_failure(write_and_check(), 2, "update");
}

TEST_F(OwnTrace, WeightsThatChangeBetweenStepsFailAtTheStart) {
  tensors[1]["weights/transformer.ln_f.bias"] = tensors[0]["weights/transformer.ln_f.bias"];
  expect_failure(write_and_check(), 2, "start");
}

TEST_F(OwnTrace, AMissingTensorOrANanLossIsAFailureNotAnError) {
  tensors[1].erase("grad/transformer.wpe.weight");
  expect_failure(write_and_check(), 2, "gradient");
  scratch.write(
      "step-000001.json",
      R"({"lr": 0.01, "loss": NaN, "note": "NaN \" NaN", "documents": [{"input_ids": [1, 2]}]})");
  expect_failure(check(), 1, "loss");
}

TEST_F(OwnTrace, BadInputIsNamedAlsoAfterADivergence) {
  steps[0]["loss"] = 0;
  steps[1]["documents"][2]["input_ids"][0] = 53;
  expect_bad_input(write_and_check(), "step-000002.json: documents[2]: input_ids[0] is 53");
  steps[0].erase("lr");
  expect_bad_input(write_and_check(), "step-000001.json: lr is missing");
  std::filesystem::remove(scratch.path() / "step-000001.safetensors");
  expect_bad_input(check(), "step-000001.safetensors: is missing");
  header["format"] = "twinstep-trace/2";
  expect_bad_input(write_and_check(), "trace.json: format is \"twinstep-trace/2\"");
}

TEST_F(OwnTrace, Tf32IsAllowedMoreThanFp32AndLessThanBf16) {
  const auto fails_gradient = [&](const char* precision, double factor) {
    header["precision"] = precision;
    const TensorMap right = tensors[1];
    for (auto& [name, tensor] : tensors[1]) {
      if (name.starts_with("grad/")) tensor = tensor * factor;
    }
    const Json divergence = write_and_check().scenario()["first_divergence"];
    tensors[1] = right;
    return !divergence.is_null() && divergence["stage"] == "gradient";
  };
  EXPECT_TRUE(fails_gradient("fp32", 1.0003));
  EXPECT_FALSE(fails_gradient("TF32", 1.0003));
  EXPECT_TRUE(fails_gradient("tf32", 1.005));
  EXPECT_FALSE(fails_gradient("bfloat16", 1.005));
}

TEST_F(OwnTrace, ASkippedStepMustMoveNothing) {
  steps[1]["skipped"] = true;
  header["precision"] = "fp16";
  steps[1]["loss_scale"] = 1e30;
  expect_failure(write_and_check(), 2, "state");
}

TEST_F(OwnTrace, ALaterFirstStepNeedsItsMoments) {
  header["first_step"] = 2;
  expect_bad_input(write_and_check(), "step-000002.safetensors: lacks m_before/");
}

TEST_F(OwnTrace, TensorsOfAnotherModelAreBadInput) {
  tensors[1]["grad/lm_head.weight"] = tensors[1]["grad/transformer.wte.weight"];
  expect_bad_input(write_and_check(), "grad/lm_head.weight is not a tensor of the model");
  header["model"]["n_inner"] = 44;
  expect_bad_input(write_and_check(), "has shape [45], and the model in trace.json has [44]");
}

}  // namespace
}  // namespace twinstep
