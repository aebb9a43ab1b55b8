#include "harness/workflows/judged_run.h"

#include "harness/io/errors.h"
#include "harness/io/paging.h"
#include "harness/io/sha256.h"
#include "harness/judge/judge.h"
#include "harness/judge/noise/allowance.h"
#include "harness/judge/stages/counter_check.h"
#include "harness/judge/stages/exact.h"
#include "harness/ranks/assembly.h"
#include "harness/timing/threads.h"
#include "optimized/zero/memory_plan.h"

namespace twinstep {
namespace {

// Records, first weights, the fp64 reference with its gradient, and a noise run.
constexpr double kJudgeBytesPerParameter = 100;
// What a rank gathers for its record, or the plain trainer that is timed.
constexpr double kRecordBytesPerParameter = 36;

Judge judge_for(const Job& job) {
  const TrainingSpec& training = job.scenario.training;
  const auto parameters = static_cast<double>(parameter_count(training.model));
  job.require_memory(std::min<double>(kJudgeBytesPerParameter * parameters, Paging::kUsualBudget) +
                     kRecordBytesPerParameter * parameters +
                     (job.scenario.timed ? job.reference_activation_bytes(sizeof(float)) : 0));
  Script script{training, job.dataset.get()};
  for (const Parameter& each : parameters_of(training.model))
    script.first_weights[each.name] = lasting_copy(job.first_weights(each), at::kFloat);
  for (const ScriptEvent& event : job.scenario.events) {
    if (event.action == Action::overflow) script.forced_overflows.insert(event.after_step + 1);
  }
  return Judge(std::move(script), training.device == Device::cuda ? at::kCUDA : at::kCPU);
}

void train_on(Pass& pass, Cluster& cluster, const std::function<void(const StepSummary&)>& note) {
  for (; !pass->finished(); pass->after_step()) {
    pass->before_step();
    note(cluster.step());
  }
}

// In fp32 the whole model is judged sharply enough, so taps are needed only to say where it is
// wrong. For that the run is repeated up to the failure. `judge` has judged all steps before that.
void name_the_module(const Job& job, Cluster& cluster, int64_t steps_taken, Judge judge,
                     ScenarioResult& result) {
  std::vector<std::string> notices;  // the judged run has given them already
  Pass pass(job, cluster, notices);
  for (int64_t step = 1; step < steps_taken; ++step) {
    pass->before_step();
    cluster.step();
    pass->after_step();
  }
  pass->before_step();
  const StepRecord record = cluster.recorded_step(/*tapped=*/true);
  cluster.rest();
  Comparisons comparisons = judge.judge(record);
  const auto is_wrong_module = [](const Comparison& each) { return each.module && !each.passes(); };
  if (std::ranges::none_of(comparisons, is_wrong_module)) return;
  result.diverge(record.summary.step, *most_telling(comparisons));
  for (StepResult& step : result.steps) {
    if (step.summary.step == record.summary.step) step.comparisons = comparisons;
  }
}

// What each rank measured in its buffers, against what `memory` predicts by arithmetic.
void judge_state_bytes(const Scenario& scenario, const Execution& execution,
                       ScenarioResult& result) {
  TrainingSpec last = scenario.training;
  for (const ScriptEvent& event : scenario.events) {
    last.zero.ranks = event.ranks.value_or(last.zero.ranks);
    last.zero.stage = event.stage.value_or(last.zero.stage);
  }
  const optimized::MemoryPlan plan = optimized::plan_memory(last);
  for (const RankMemory& rank : execution.ranks) {
    for (const Comparison& comparison :
         {compare_numbers("state bytes on the device", static_cast<double>(rank.device_state_bytes),
                          plan.device_state, 0),
          compare_numbers("state bytes on the host", static_cast<double>(rank.host_state_bytes),
                          plan.host_state, 0)}) {
      if (!comparison.passes()) return result.diverge(last.steps, comparison);
    }
  }
}

}  // namespace

Pass::Pass(const Job& job, Cluster& cluster, std::vector<std::string>& notices) {
  if (job.interrupts_ranks()) {
    store_ = assemble_store(job.scenario, folder_.emplace().path(), Json::object());
  }
  player_ = std::make_unique<ScriptPlayer>(job.scenario, cluster, store_.get(), notices);
}

TensorMap judge_run(const Job& job, Cluster& cluster, const Judging& judging,
                    ScenarioResult& result) {
  const Paging paging;
  Judge judge = judge_for(job);
  Judge at_checkpoint = judge;
  const bool tapped = job.scenario.training.precision != Precision::fp32;
  TensorMap weights;
  int64_t steps_taken = 0;  // with those that are taken again
  for (Pass pass(job, cluster, result.notices);
       !pass->finished() && pass->steps() < judging.last_step;) {
    if (judging.before_step) judging.before_step(pass->steps() + 1);
    pass->before_step();
    const StepRecord record = cluster.recorded_step(tapped);
    ++steps_taken;
    cluster.rest();
    use_threads(judging.threads);
    result.totals = record.summary.progress;
    const Judge before = judge;
    const bool passes = result.add_step(record.summary, judge.judge(record));
    rest_threads();
    if (!passes) {
      result.assurance = judge.assurance();
      if (judging.past_divergence) {
        pass->after_step();
        train_on(pass, cluster,
                 [&](const StepSummary& summary) { result.add_unjudged_step(summary); });
      }
      const Stage stage = result.first_divergence.value_or(Divergence{}).comparison.stage;
      if (!tapped && (stage == Stage::loss || stage == Stage::gradient))
        name_the_module(job, cluster, steps_taken, before, result);
      return weights;
    }

    pass->after_step();
    weights = record.after.weights;
    if (pass->saved_steps() == judge.progress().steps) at_checkpoint = judge;
    if (pass->steps() != judge.progress().steps) judge = at_checkpoint;
  }
  result.assurance = judge.assurance();
  result.weights_sha256 = sha256_of(weights);
  result.execution = cluster.describe();
  if (judge.progress().steps == job.scenario.training.steps)
    judge_state_bytes(job.scenario, *result.execution, result);
  return weights;
}

bool ends_as_judged(const Job& job, Cluster& cluster, const TensorMap& judged, double gpu_allowance,
                    ScenarioResult& result) {
  const TensorMap weights = cluster.weights();
  Comparison comparison =
      compare_exactly(Stage::state, "weights of the timed run", weights, judged);
  if (!job.scenario.training.repeats()) {
    comparison.error = distance(weights, judged);
    comparison.allowed = gpu_allowance;
  }
  if (comparison.passes()) return true;
  comparison.hint =
      "the unrecorded run ended on other weights than the judged one: a race, or "
      "arithmetic that does not repeat";
  result.diverge(job.scenario.training.steps, comparison);
  return false;
}

void repeat_unrecorded(const Job& job, Cluster& cluster, const TensorMap& judged,
                       ScenarioResult& result) {
  if (!job.scenario.training.repeats()) return;
  std::vector<std::string> notices;  // the judged run has given them already
  Pass pass(job, cluster, notices);
  cluster.warm_up();
  std::optional<Progress> totals;
  train_on(pass, cluster, [&](const StepSummary& summary) { totals = summary.progress; });
  if (!ends_as_judged(job, cluster, judged, 0, result) || totals == result.totals) return;
  result.diverge(job.scenario.training.steps, {.stage = Stage::counters,
                                               .quantity = "totals of the unrecorded run",
                                               .error = 1,
                                               .hint = "they differ from those of the judged run"});
}

ScenarioResult judge_quickly(const Job& job, RankPool& pool, const Judging& judging, bool repeat) {
  ScenarioResult result = job.blank_result("");
  result.attempt([&] {
    if (const auto missing = job.missing_device()) throw RunError("{}", *missing);
    Cluster cluster(job.scenario, pool);
    const TensorMap judged = judge_run(job, cluster, judging, result);
    if (repeat && !result.first_divergence) repeat_unrecorded(job, cluster, judged, result);
  });
  return result;
}

}  // namespace twinstep
