#include "harness/workflows/check.h"

#include "harness/input/scenario/training_config.h"
#include "harness/input/trace/trace.h"
#include "harness/spec/families/model_config.h"
#include "harness/timing/threads.h"
#include "harness/workflows/command_line.h"
#include "harness/workflows/memory_need.h"

#include <ATen/Parallel.h>
#include <fmt/format.h>

namespace twinstep {
namespace {

constexpr int64_t kStepsInDetail = 20;
// For each trained parameter: the last step's outputs, and the judge's own moments.
constexpr double kBytesPerTrainedParameter = 32;
// For each parameter of the model: the reference in fp64, and a noise run.
constexpr double kOracleBytesPerParameter = 36;

ScenarioResult blank_result(const Trace& trace, const Path& path) {
  const Subject& subject = trace.subject();
  const std::string precision = subject.tf32 ? "tf32" : name_of(subject.precision);
  const Json model =
      subject.knows_model ? model_config_json(subject.model) : Json{{"model_type", "other"}};
  const Json optimizer =
      subject.knows_optimizer ? optimizer_json(subject.optimizer) : Json{{"name", "other"}};
  return {.name = trace.name(),
          .setup = fmt::format("{} {}, {}", model.value("model_type", ""), precision,
                               optimizer.value("name", "")),
          .command = command_line({"check", path}),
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

}  // namespace

ScenarioResult check_trace(const CheckRequest& request, Observer& observer) {
  at::set_num_threads(usable_cores());
  const Trace trace(request.trace);
  ScenarioResult result = blank_result(trace, request.trace);
  require_memory_for(trace, {.summary = {.step = trace.first_step()}});

  Judge judge(trace.subject(), trace.declared());
  LoopProgress progress(observer);
  for (int64_t step = trace.first_step(); step <= trace.steps(); ++step) {
    // Steps after a divergence are still read: bad input comes before a disagreement.
    const StepRecord record = trace.read_step(step);
    if (result.first_divergence) continue;
    require_memory_for(trace, record);
    progress.update(fmt::format("{}: judging step {} of {}", result.name, step, trace.steps()));
    const bool passes = result.add_step(record.summary, judge.judge(record));
    if (passes && std::ssize(result.steps) > kStepsInDetail)
      keep_the_worst_of_each_stage(result.steps.back().comparisons);
  }
  result.totals = judge.progress();
  result.not_checked = judge.not_checked();
  return result;
}

}  // namespace twinstep
