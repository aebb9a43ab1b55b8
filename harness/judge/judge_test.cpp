// The judge against the reference trainer's own records: right as they are, and wrong by one fault
// each, which it must find at the right stage.

#include "harness/judge/judge.h"

#include "harness/testing/fixtures.h"
#include "reference/trainer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros_like.h>

namespace twinstep {
namespace {

using namespace testing;

constexpr const char* kTensor = "model.layers.1.mlp.up_proj.weight";

class Judging : public ::testing::Test {
 protected:
  /// The worst comparison of the first step that fails, if any. The trainer follows `actual`,
  /// and the judge `spec`; `tamper` changes the record of step 2.
  std::optional<Comparison> first_failure(const TrainingSpec& actual,
                                          const std::function<void(StepRecord&)>& tamper = {}) {
    const TensorMap weights = random_weights(spec.model);
    reference::PlainTrainer trainer(actual, corpus, weights, dtype_of(actual.precision));
    Judge judge(Script{spec, &corpus, weights});
    for (int64_t step = 1; step <= spec.steps; ++step) {
      StepRecord record = trainer.recorded_step();
      if (tamper && step == 2) tamper(record);
      const Comparisons comparisons = judge.judge(record);
      if (!worst_of(comparisons)->passes()) return *worst_of(comparisons);
    }
    not_checked = judge.assurance().not_checked;
    return std::nullopt;
  }

  std::string where(const TrainingSpec& actual,
                    const std::function<void(StepRecord&)>& tamper = {}) {
    const auto failure = first_failure(actual, tamper);
    return failure ? name_of(failure->stage) : "nowhere";
  }

  TrainingSpec spec = small_training("llama");
  DocumentList corpus{random_documents(21, 40, 53)};
  std::vector<std::string> not_checked;
};

void scale(TensorMap& tensors, double factor) {
  for (auto& [name, tensor] : tensors) tensor = tensor * factor;
}

Progress& progress_of(StepRecord& record) {
  return record.summary.progress.value();  // NOLINT(*-optional-access)
}

TEST_F(Judging, ARightTrainerPassesWithEverythingChecked) {
  EXPECT_EQ(where(spec), "nowhere");
  EXPECT_THAT(not_checked, IsEmpty());
}

TEST_F(Judging, EachWrongRecordFailsAtItsOwnStage) {
  const std::vector<std::pair<std::string, std::function<void(StepRecord&)>>> faults{
      {"start",
       [](StepRecord& r) { r.before.weights[kTensor] = r.before.weights[kTensor] * (1 + 2e-7); }},
      {"start",
       [](StepRecord& r) {
         r.before.slots["v"][kTensor] = at::zeros_like(r.before.slots["v"][kTensor]);
       }},
      {"start", [](StepRecord& r) { r.before.slots["m"].clear(); }},
      {"data", [](StepRecord& r) { r.documents.pop_back(); }},
      {"data", [](StepRecord& r) { r.documents[0] = r.documents[1]; }},
      {"data", [](StepRecord& r) { progress_of(r).targets += 1; }},
      {"loss", [](StepRecord& r) { r.summary.loss = r.summary.loss.value_or(0) * (1 + 1e-5); }},
      {"loss", [](StepRecord& r) { r.summary.loss = NAN; }},
      {"loss", [](StepRecord& r) { r.summary.loss.reset(); }},
      {"gradient", [](StepRecord& r) { r.gradient[kTensor] = r.gradient[kTensor] * 1.0001; }},
      {"gradient", [](StepRecord& r) { r.gradient[kTensor][0][0] = NAN; }},
      {"gradient", [](StepRecord& r) { r.gradient.erase(kTensor); }},
      {"grad_norm",
       [](StepRecord& r) { r.summary.grad_norm = r.summary.grad_norm.value_or(0) * (1 + 1e-5); }},
      {"grad_norm", [](StepRecord& r) { r.summary.grad_norm = NAN; }},
      {"update", [](StepRecord& r) { r.after.weights[kTensor] = r.before.weights[kTensor]; }},
      {"update", [](StepRecord& r) { scale(r.after.slots["m"], 1.0001); }},
      {"update", [](StepRecord& r) { r.after.slots["v"].clear(); }},
      {"counters", [](StepRecord& r) { progress_of(r).flops.needed += 1; }},
      {"counters", [](StepRecord& r) { progress_of(r).loss_scale = 2; }},
      {"counters", [](StepRecord& r) { r.summary.outcome = Outcome::no_targets; }},
      {"counters", [](StepRecord& r) { r.summary.outcome = Outcome::overflow; }},
      {"state", [](StepRecord& r) { r.working_weights.push_back(r.before.weights); }}};
  for (size_t i = 0; i < faults.size(); ++i)
    EXPECT_EQ(where(spec, faults[i].second), faults[i].first) << "fault " << i;
}

TEST_F(Judging, EachWrongSettingFailsAtItsOwnStage) {
  const std::vector<std::pair<std::string, std::function<void(TrainingSpec&)>>> faults{
      {"data", [](TrainingSpec& s) { s.shuffle = true; }},
      {"loss", [](TrainingSpec& s) { s.objective.weighting = Weighting::sequence; }},
      {"loss", [](TrainingSpec& s) { s.model = small_model("llama", R"({"rope_theta": 5000})"); }},
      {"loss", [](TrainingSpec& s) { s.objective.label_smoothing = 0.1; }},
      {"loss", [](TrainingSpec& s) { s.objective.z_loss = 1e-4; }},
      {"update", [](TrainingSpec& s) { s.optimizer.variant = LambVariant::apex; }},
      {"update", [](TrainingSpec& s) { s.optimizer.variant = LambVariant::colossalai; }},
      {"update", [](TrainingSpec& s) { s.optimizer.weight_decay = 0.09; }},
      {"update", [](TrainingSpec& s) { s.optimizer.no_decay.clear(); }},
      {"update", [](TrainingSpec& s) { s.optimizer.clip_norm.reset(); }},
      {"update", [](TrainingSpec& s) { s.optimizer.eps = 1e-8; }},
      {"counters", [](TrainingSpec& s) { s.optimizer.schedule = Schedule::linear; }}};
  for (size_t i = 0; i < faults.size(); ++i) {
    TrainingSpec actual = spec;
    faults[i].second(actual);
    EXPECT_EQ(where(actual), faults[i].first) << "fault " << i;
  }
}

TEST_F(Judging, ATwoPercentErrorOfScaleShowsInBf16AndIsNamed) {
  spec.precision = Precision::bf16;
  ASSERT_EQ(where(spec), "nowhere");
  const Comparison failure =
      first_failure(spec, [](StepRecord& r) { scale(r.gradient, 1.02); }).value_or(Comparison{});
  EXPECT_EQ(failure.stage, Stage::gradient);
  EXPECT_THAT(failure.hint, ::testing::ContainsRegex("1\\.0[12][0-9] times too large"));
}

TEST_F(Judging, AScaleIsHintedOnlyForTheTensorsThatItExplains) {
  const auto one_tensor = [](StepRecord& r) { r.gradient[kTensor] = r.gradient[kTensor] * 4; };
  const Comparison failure = first_failure(spec, one_tensor).value_or(Comparison{});
  EXPECT_EQ(failure.tensor, kTensor);
  EXPECT_THAT(failure.hint,
              ::testing::HasSubstr("up_proj.weight alone, the gradient is 4.000 times"));
  const auto unevenly = [](StepRecord& r) { r.gradient[kTensor] = r.gradient[kTensor].relu() * 4; };
  EXPECT_EQ(first_failure(spec, unevenly).value_or(Comparison{.hint = "none failed"}).hint, "");
}

TEST_F(Judging, AnOverflowWithAmpleHeadroomIsWrong) {
  spec.precision = Precision::fp16;
  ASSERT_EQ(where(spec), "nowhere");
  EXPECT_EQ(where(spec, [](StepRecord& r) { r.summary.outcome = Outcome::overflow; }), "counters");
}

TEST_F(Judging, ASkippedStepMayMoveNothingAndVouchesForNoGradient) {
  corpus = DocumentList({{{1, 2}, {1, kIgnoredLabel}}});
  EXPECT_EQ(where(spec), "nowhere");
  EXPECT_THAT(not_checked, ElementsAre("loss", "gradient", "grad_norm", "update"));
  EXPECT_EQ(where(spec,
                  [](StepRecord& r) {
                    r.after.slots["m"][kTensor] = r.after.slots["m"][kTensor] + 1e-9;
                  }),
            "state");
}

TEST_F(Judging, ATensorWhoseGradientIsZeroInTheoryIsNotVouchedFor) {
  spec.model = small_model("llama", R"({"attention_bias": true})");
  corpus = DocumentList({{{1, 1, 1}, {1, 1, 1}}});  // all values are equal, so no score matters
  EXPECT_EQ(where(spec), "nowhere");
  EXPECT_THAT(not_checked, Contains("gradient/model.layers.0.self_attn.q_proj.weight"));
}

}  // namespace
}  // namespace twinstep
