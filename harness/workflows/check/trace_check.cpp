#include "harness/workflows/check/trace_check.h"

#include "harness/input/scenario/training_config.h"
#include "harness/input/trace/trace.h"
#include "harness/io/errors.h"
#include "harness/judge/noise/allowance.h"
#include "harness/judge/resume_judge.h"
#include "harness/judge/stages/exact.h"
#include "harness/spec/families/model_config.h"
#include "harness/timing/threads.h"
#include "harness/workflows/memory_need.h"

namespace twinstep {
namespace {

constexpr int64_t kStepsInDetail = 20;
// For each trained parameter: the last step's outputs, and the judge's own moments.
constexpr double kBytesPerTrainedParameter = 32;
// For each parameter of the model: the reference in fp64, and a noise run.
constexpr double kOracleBytesPerParameter = 36;
// Base's runs of a step are together about as large again.
constexpr double kBaseRunsFactor = 2;

ScenarioResult blank_result(const Trace& trace) {
  const Subject& subject = trace.subject();
  const std::string precision = subject.tf32 ? "tf32" : name_of(subject.precision);
  const Json model =
      subject.knows_model ? model_config_json(subject.model) : Json{{"model_type", "other"}};
  Json optimizer{{"name", "other"}};
  if (subject.knows_optimizer) {
    optimizer = subject.optimizer.algorithm <= Algorithm::adamw ? optimizer_json(subject.optimizer)
                                                                : trace.optimizer();
  }
  return {.name = trace.name(),
          .setup = trace.setup().value_or(fmt::format("{} {}, {}", model.value("model_type", ""),
                                                      precision, optimizer.value("name", ""))),
          .resolved = {{"producer", trace.producer()},
                       {"precision", precision},
                       {"model", model},
                       {"loss", objective_json(subject.objective)},
                       {"optimizer", optimizer}},
          .notices = trace.notices()};
}

void require_memory_for(const Trace& trace, const StepRecord& record) {
  const Subject& subject = trace.subject();
  double bytes = trace.largest_step_bytes();
  for (const Parameter& each : subject.trained)
    bytes += kBytesPerTrainedParameter * static_cast<double>(each.size());
  if (trace.against() == Against::base) bytes *= kBaseRunsFactor;
  if (subject.knows_model && record.plain_runs.empty() && !record.documents.empty()) {
    bytes += kOracleBytesPerParameter * static_cast<double>(parameter_count(subject.model)) +
             sizeof(double) * reference_activations(subject.model, record.documents);
  }
  require_memory(bytes, fmt::format("judging step {}", record.summary.step),
                 "a smaller model or shorter documents");
}

// So that a long trace's result stays small.
void keep_the_worst_of_each_stage(Comparisons& comparisons) {
  std::ranges::stable_sort(
      comparisons, {}, [](const Comparison& each) { return std::pair{each.stage, -each.ratio()}; });
  const auto later = std::ranges::unique(comparisons, {}, &Comparison::stage);
  comparisons = Comparisons(comparisons.begin(), later.begin());
}

void judge_steps(const Trace& trace, const Demands& demands, Observer& observer,
                 ScenarioResult& result) {
  Judge judge(trace.subject(), trace.declared());
  LoopProgress progress(observer);
  for (int64_t step = trace.first_step(); step <= trace.steps(); ++step) {
    // Steps after a divergence are still read: bad input comes before a disagreement.
    const StepRecord record = trace.read_step(step);
    if (result.first_divergence) continue;
    require_memory_for(trace, record);
    progress.update(fmt::format("judging step {} of {}", step, trace.steps()));
    Comparisons comparisons = judge.judge(record);
    // A step in which nothing was compared fails, unless a required stage can say so better.
    if (comparisons.empty() && demands.required) {
      result.add_unjudged_step(record.summary);
      continue;
    }
    const bool passes = result.add_step(record.summary, std::move(comparisons));
    if (passes && std::ssize(result.steps) > kStepsInDetail)
      keep_the_worst_of_each_stage(result.steps.back().comparisons);
  }
  result.totals = judge.progress();
  result.assurance = judge.assurance();
  std::ranges::copy(judge.notices(), std::back_inserter(result.notices));
}

// The step of the unbroken run that began from the nearest weights. At a rate of 0 several did, and
// then the optimizer's count decides. One past the last stands for the weights that it ended on.
int64_t step_resumed_at(const Trace& unbroken, const StepRecord& resumed) {
  std::vector<std::tuple<double, int64_t, int64_t>> candidates;
  for (int64_t step = unbroken.first_step(); step <= unbroken.steps(); ++step) {
    const StepRecord record = unbroken.read_step(step);
    const auto add = [&](int64_t number, const TensorMap& weights) {
      candidates.emplace_back(
          distance(only(weights, unbroken.subject().trained), resumed.before.weights),
          std::abs(number - resumed.summary.step), number);
    };
    add(step, record.before.weights);
    if (step == unbroken.steps()) add(step + 1, record.after.weights);
  }
  return std::get<2>(std::ranges::min(candidates));
}

// Empty if that step shows a checkpoint, and has a twin.
std::string why_not_a_resume(const Trace& unbroken, int64_t step, const StepRecord& resumed) {
  if (step > unbroken.steps())
    return "it resumes after the last recorded update; resume from an earlier checkpoint";
  if (step > unbroken.first_step()) return "";
  const TensorMap weights =
      only(unbroken.read_step(step).before.weights, unbroken.subject().trained);
  const bool same = distance(weights, resumed.before.weights) == 0;
  if (step > 1) return same ? "" : "it resumes before the first recorded update; lower --skip";
  // With the first weights and a later optimizer state, it has loaded half of a checkpoint.
  if (resumed.summary.step > 1) return "";
  return fmt::format(
      "the second command starts afresh; let the first save before its update {}, or raise --steps "
      "or --skip",
      unbroken.steps());
}

void judge_resume(const Trace& unbroken, ScenarioResult& result) {
  const Trace resumed(unbroken.folder() / kResumedTrace);
  const auto shape_of = [](const Parameter& each) { return std::pair{each.name, each.shape}; };
  if (!std::ranges::equal(resumed.subject().trained, unbroken.subject().trained, {}, shape_of,
                          shape_of)) {
    result.diverge(resumed.first_step(),
                   unusable(Stage::start, "weights", "the resumed run trains other tensors"));
    return;
  }
  const StepRecord first = resumed.read_step(resumed.first_step());
  const int64_t begin = step_resumed_at(unbroken, first);
  if (const std::string reason = why_not_a_resume(unbroken, begin, first); !reason.empty()) {
    Coverage nothing;
    for (const Stage stage : resume_stages()) nothing.leave_undecided(stage, reason);
    result.assurance = nothing.assurance();
    result.add_unjudged_step(first.summary);
    return;
  }
  result.notices.push_back(fmt::format("it resumes after update {}", begin - 1));
  ResumeJudge judge(unbroken.subject().precision);
  const int64_t offset = resumed.first_step() - begin;
  for (int64_t step = begin; step <= unbroken.steps(); ++step) {
    if (step + offset > resumed.steps()) {
      result.notices.push_back(fmt::format("the resumed run ends before update {}", step));
      break;
    }
    StepRecord twin = unbroken.read_step(step);
    if (step == begin && step > unbroken.first_step())
      twin.before.slots = unbroken.read_step(step - 1).after.slots;
    StepRecord record = resumed.read_step(step + offset);
    record.summary.step = step;
    if (!result.add_step(record.summary, judge.judge(record, twin))) break;
  }
  result.assurance = judge.assurance();
}

}  // namespace

ScenarioResult check_trace(const Path& folder, Demands demands, Observer& observer) {
  use_threads(usable_cores());
  const Trace trace(folder);
  ScenarioResult result = blank_result(trace);
  require_memory_for(trace, {.summary = {.step = trace.first_step()}});

  if (!demands.required) demands.required = trace.demands().required;
  demands.strict = demands.strict || trace.demands().strict;
  if (trace.against() == Against::resume) {
    judge_resume(trace, result);
  } else {
    judge_steps(trace, demands, observer, result);
  }
  result.meet(demands);
  return result;
}

}  // namespace twinstep
