#include "harness/workflows/check/check.h"

#include "harness/input/scenario/training_config.h"
#include "harness/input/trace/trace.h"
#include "harness/io/errors.h"
#include "harness/spec/families/model_config.h"
#include "harness/timing/threads.h"
#include "harness/workflows/command_line.h"
#include "harness/workflows/memory_need.h"

#include <fmt/ranges.h>

namespace twinstep {
namespace {

constexpr int64_t kStepsInDetail = 20;
// For each trained parameter: the last step's outputs, and the judge's own moments.
constexpr double kBytesPerTrainedParameter = 32;
// For each parameter of the model: the reference in fp64, and a noise run.
constexpr double kOracleBytesPerParameter = 36;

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

ScenarioResult check_trace(const Path& folder, Demands demands, Observer& observer) {
  use_threads(usable_cores());
  const Trace trace(folder);
  ScenarioResult result = blank_result(trace);
  require_memory_for(trace, {.summary = {.step = trace.first_step()}});

  if (!demands.required) demands.required = trace.demands().required;
  demands.strict = demands.strict || trace.demands().strict;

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
  result.meet(demands);
  return result;
}

// The script's file, or else the program.
std::string name_of_command(const std::vector<std::string>& command) {
  const auto script = std::ranges::find_if(command, [](const std::string& word) {
    return word.ends_with(".py") || word.ends_with(".sh");
  });
  return Path(script == command.end() ? command.at(0) : *script).filename();
}

std::vector<std::string> demand_words(const Demands& demands) {
  std::vector<std::string> words;
  std::vector<std::string> stages;
  for (const Stage stage : demands.required.value_or(std::vector<Stage>{}))
    stages.push_back(name_of(stage));
  if (!stages.empty()) words = {"--require", fmt::format("{}", fmt::join(stages, ","))};
  if (demands.strict) words.emplace_back("--strict");
  return words;
}

std::string repeat_line(const CheckRequest& request) {
  std::vector<std::string> words = demand_words(request.demands);
  words.insert(words.begin(), "check");
  const RecordingRequest& recording = request.recording;
  if (recording.command.empty()) words.push_back(request.trace);
  const RecordingRequest usual;
  for (const auto& [flag, value] :
       {std::pair{"--steps", recording.steps == usual.steps ? "" : std::to_string(recording.steps)},
        {"--skip", recording.skip == usual.skip ? "" : std::to_string(recording.skip)},
        {"--weighting", recording.weighting},
        {"--loss", recording.loss},
        {"--reference", recording.reference}}) {
    if (!value.empty()) words.insert(words.end(), {flag, value});
  }
  if (!recording.command.empty()) words.emplace_back("--");
  words.insert(words.end(), recording.command.begin(), recording.command.end());
  return command_line(words);
}

ScenarioResult check_script(const CheckRequest& request, Observer& observer) {
  namespace fs = std::filesystem;
  if (std::error_code error; fs::exists(request.out, error) &&
                             (!fs::is_directory(request.out) || !fs::is_empty(request.out))) {
    throw InputError("--out {}: name a new or empty folder", request.out.string());
  }
  const TemporaryFolder scratch;
  const Path folder = request.out.empty() ? scratch.path() / "trace" : request.out;
  if (std::error_code error; !fs::create_directories(folder, error) && error)
    throw InputError("--out {}: {}", folder.string(), error.message());
  const auto failure =
      record_command(request.recording, request.demands, folder, scratch, observer);

  ScenarioResult result{.setup = "-", .assurance = no_assurance()};
  const auto is_step = [](const Path& file) {
    return glob_matches("step-*.json", file.filename());
  };
  if (std::ranges::any_of(fs::directory_iterator(folder), is_step))
    result = check_trace(folder, request.demands, observer);
  result.name = name_of_command(request.recording.command);
  if (failure || result.steps.empty()) {
    result.stop(RunError("{}", failure.value_or("the recorder wrote no step")));
  } else if (!result.first_divergence && std::ssize(result.steps) < request.recording.steps) {
    result.notices.push_back(fmt::format("only {} of {} steps could be recorded",
                                         result.steps.size(), request.recording.steps));
  }
  return result;
}

}  // namespace

ScenarioResult check_trainer(const CheckRequest& request, Observer& observer) {
  ScenarioResult result = request.recording.command.empty()
                              ? check_trace(request.trace, request.demands, observer)
                              : check_script(request, observer);
  result.command = repeat_line(request);
  return result;
}

}  // namespace twinstep
