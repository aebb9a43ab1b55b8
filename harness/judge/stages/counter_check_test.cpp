#include "harness/judge/judge.h"
#include "harness/testing/thread_ranks.h"

namespace twinstep {
namespace {

using namespace twinstep::testing;

TEST(Counters, EveryOneIsJudged) {
  TrainingSpec spec = small_training("gemma3_text", Precision::fp16);
  spec.batch.micro_batch_tokens = 160;
  const DocumentList corpus(random_documents(7, 100, spec.model.vocab_size));
  const TensorMap weights = random_weights(spec.model);
  const StepRecord right = ThreadRanks(spec, corpus, start_from(weights)).recorded_step();
  const auto failures_if = [&](const std::function<void(StepRecord&, Progress&)>& change) {
    StepRecord record = right;
    Progress totals = record.summary.progress.value_or(Progress{});
    change(record, totals);
    record.summary.progress = totals;
    return failures(Judge(Script{spec, &corpus, weights}).judge(record));
  };
  EXPECT_EQ(failures_if([](StepRecord&, Progress&) {}), "");

  for (const FlopConvention& convention : kFlopConventions) {
    const auto too_many = [&](StepRecord&, Progress& totals) {
      FlopCount& count = totals.flops.*convention.count;
      count += convention.count == &Flops::executed ? count : 1;
    };
    const auto none = [&](StepRecord&, Progress& totals) { totals.flops.*convention.count = 0; };
    EXPECT_THAT(failures_if(too_many), HasSubstr(std::string(convention.name) + " FLOPs"));
    EXPECT_THAT(failures_if(none), HasSubstr(std::string(convention.name) + " FLOPs"));
  }
  EXPECT_THAT(failures_if([](StepRecord&, Progress& totals) { totals.steps_at_scale += 1; }),
              HasSubstr("at this loss scale"));
  EXPECT_THAT(failures_if([](StepRecord& record, Progress&) { record.rows.clear(); }),
              HasSubstr("executed FLOPs"));
  EXPECT_THAT(failures_if([](StepRecord& record, Progress&) { record.rows[0].push_back(160); }),
              AllOf(HasSubstr("rows of a micro-batch"), HasSubstr("packed rows")));
}

}  // namespace
}  // namespace twinstep
