// Hints for a stranger's trace: the judge has the records, and nothing else.

#include "harness/judge/judge.h"
#include "harness/testing/fixtures.h"
#include "reference/trainer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros_like.h>

namespace twinstep {
namespace {

using namespace testing;
using ::testing::EndsWith;
using Tamper = std::function<void(StepRecord&)>;

constexpr const char* kWrongTensor = "model.layers.1.mlp.up_proj.weight";

class Hints : public ::testing::Test {
 protected:
  /// The hint of the first failure. The trainer follows `actual`, the trace declares `spec`, and
  /// `tamper` changes step 2.
  std::string hint(const Tamper& tamper) {
    reference::PlainTrainer trainer(actual, corpus, random_weights(spec.model),
                                    dtype_of(spec.precision));
    Judge judge(Subject{spec.model, spec.precision, spec.objective, spec.optimizer});
    for (int step = 1; step <= 2; ++step) {
      StepRecord record = trainer.recorded_step();
      if (tamper && step == 2) tamper(record);
      record.before.slots["m"] = record.before.slots["v"] = record.after.slots["m"] =
          record.after.slots["v"] = {};
      const Comparisons comparisons = judge.judge(record);
      if (!all_pass(comparisons)) return worst_of(comparisons)->hint;
    }
    return "it passes";
  }

  std::string hint_if(const std::function<void(TrainingSpec&)>& change) {
    change(actual = spec);
    return hint({});
  }

  TensorMap gradient_of(const StepRecord& record, const std::vector<Document>& documents) const {
    return reference::loss_and_gradient(spec.model, record.before.weights, documents, {},
                                        {.dtype = dtype_of(spec.precision)})
        .gradient;
  }

  TrainingSpec spec = small_training("llama");
  TrainingSpec actual = spec;
  DocumentList corpus{random_documents(21, 40, 53)};
};

void scale(StepRecord& record, double factor) {
  for (auto& [name, tensor] : record.gradient) tensor = tensor * factor;
}

Tamper scaled(double factor, std::optional<int64_t> ranks, std::optional<int64_t> micro_batches) {
  return [=](StepRecord& record) {
    scale(record, factor);
    record.ranks = ranks;
    record.micro_batches = micro_batches;
  };
}

TEST_F(Hints, AFactorIsMatchedWithWhatTheTraceTells) {
  EXPECT_EQ(hint(scaled(3, 3, 5)),
            "the gradient is 3.000 times too large, which equals the number of ranks");
  EXPECT_THAT(hint(scaled(0.2, 3, 5)),
              EndsWith("too small, which equals the number of micro-batches"));
  EXPECT_THAT(hint(scaled(15, 3, 5)), EndsWith("which equals ranks times micro-batches"));
  EXPECT_THAT(hint(scaled(3, 3, 3)),
              EndsWith("the number of ranks, and the number of micro-batches"));
  EXPECT_THAT(hint(scaled(3, {}, {})), HasSubstr("a whole number"));
  EXPECT_EQ(hint(scaled(4, 3, 5)), "the gradient is 4.000 times too large");
  EXPECT_EQ(hint(scaled(3.01, 3, {})), "the gradient is 3.010 times too large");
}

TEST_F(Hints, ACountFromBeforeTheShiftIsNamed) {
  const auto divided_by = [](bool masked_too) {
    return [masked_too](StepRecord& record) {
      double targets = 0;
      double count = 0;
      for (const Document& document : record.documents) {
        targets += document.targets();
        count += document.length() -
                 (masked_too ? 0 : std::ranges::count(document.labels, kIgnoredLabel));
      }
      scale(record, targets / count);
    };
  };
  EXPECT_THAT(hint(divided_by(false)), HasSubstr("labels before the shift over the"));
  EXPECT_THAT(hint(divided_by(true)), HasSubstr("tokens, masked ones too, over the"));
}

TEST_F(Hints, InBf16AFactorWithinTheNoiseOfManyIsNotNamed) {
  spec.precision = actual.precision = Precision::bf16;
  EXPECT_THAT(hint(scaled(3, 3, 5)), EndsWith("the number of ranks"));
  EXPECT_THAT(hint(scaled(1 / 1.04, 3, 5)), EndsWith("times too small"));
}

TEST_F(Hints, UnequalWeightsAreFoundInBothPrecisions) {
  for (const Precision precision : {Precision::fp32, Precision::bf16}) {
    spec.precision = precision;
    EXPECT_THAT(hint_if([](TrainingSpec& s) { s.objective.weighting = Weighting::sequence; }),
                HasSubstr("documents are weighted unequally"));
  }
  spec.precision = Precision::fp32;
  EXPECT_THAT(hint_if([](TrainingSpec& s) { s.objective.weighting = Weighting::sequence; }),
              EndsWith("each document counts the same, whatever its length"));
}

TEST_F(Hints, AGradientOfOtherDataOrAnotherModelGetsNone) {
  for (const Precision precision : {Precision::fp32, Precision::bf16}) {
    spec.precision = actual.precision = precision;
    EXPECT_EQ(hint([&](StepRecord& record) {
                std::vector<Document> others = record.documents;
                for (Document& document : others) document.input_ids[0] = 1;
                record.gradient = gradient_of(record, others);
              }),
              "");
    EXPECT_EQ(hint([](StepRecord& record) {
                record.gradient[kWrongTensor] = -record.gradient[kWrongTensor];
              }),
              "");
  }
}

TEST_F(Hints, AnotherOptimizerIsNamed) {
  EXPECT_EQ(hint_if([](TrainingSpec& s) { s.optimizer.variant = LambVariant::apex; }),
            "the update matches LAMB's apex variant");
  EXPECT_EQ(hint_if([](TrainingSpec& s) { s.optimizer.algorithm = Algorithm::adamw; }),
            "the update matches AdamW");
  EXPECT_EQ(hint_if([](TrainingSpec& s) { s.optimizer.no_decay = {}; }),
            "weight decay reached tensors that no_decay exempts");
  EXPECT_EQ(hint_if([](TrainingSpec& s) { s.optimizer.weight_decay = 0; }),
            "no weight decay was applied");
  EXPECT_EQ(hint_if([](TrainingSpec& s) { s.optimizer.weight_decay /= 2; }), "");
  EXPECT_EQ(hint_if([](TrainingSpec& s) { s.optimizer.beta1 = 0.5; }), "");
}

TEST_F(Hints, ResetMomentsAreFoundThoughNoneWereRecorded) {
  const auto reset_with = [&](int64_t number) {
    return [&, number](StepRecord& record) {
      const double clip =
          reference::clip_factor(spec.optimizer, reference::global_norm(record.gradient));
      for (const auto& [name, weight] : record.before.weights) {
        record.after.weights[name] =
            weight + reference::step_tensor(spec.optimizer, name, number, record.summary.lr, weight,
                                            record.gradient[name] * clip,
                                            reference::first_slots(spec.optimizer, weight))
                         .change;
      }
    };
  };
  EXPECT_EQ(hint(reset_with(2)), "the moments were reset to zero");
  EXPECT_EQ(hint(reset_with(1)), "the moments and their step count were reset");
}

TEST_F(Hints, HalvesWithTheirOwnTrustRatiosAreFound) {
  const auto stretch = [](int64_t parts) {
    return [parts](StepRecord& record) {
      const at::Tensor before = record.before.weights[kWrongTensor];
      const at::Tensor change = record.after.weights[kWrongTensor] - before;
      double factor = 1;
      for (const at::Tensor& part : change.view(-1).chunk(parts)) part.mul_(factor += 0.25);
      record.after.weights[kWrongTensor] = before + change;
    };
  };
  EXPECT_THAT(hint(stretch(2)),
              HasSubstr(fmt::format("the halves of {} have different trust ratios: "
                                    "1.25 and 1.5 times",
                                    kWrongTensor)));
  EXPECT_THAT(hint(stretch(3)), HasSubstr("the 3 pieces of"));
  EXPECT_THAT(hint(stretch(1)), HasSubstr("moved the right way, but 1.25"));
  EXPECT_EQ(hint(stretch(100)), "");
}

}  // namespace
}  // namespace twinstep
