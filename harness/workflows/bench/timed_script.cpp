#include "harness/workflows/bench/timed_script.h"

#include "harness/io/errors.h"
#include "harness/io/process/shell.h"
#include "harness/workflows/command_line.h"
#include "harness/workflows/gate/script_counts.h"

#include <fmt/ranges.h>

namespace twinstep {
namespace {

constexpr int64_t kUsualTimedSteps = 20;

std::optional<Speedup> rate_of(const ScriptFigures& figures, const std::vector<ScriptStep>& steps) {
  if (steps.size() < 2) return std::nullopt;
  std::vector<TimedPair> pairs;
  pairs.reserve(steps.size());
  for (const ScriptStep& step : steps) pairs.push_back({step.size(), step.seconds});
  const auto [value, low, high] = estimate_speedup(pairs);
  const double rate = figures.tokens_per_second.value_or(1 / figures.step_seconds);
  return Speedup{rate, rate * low / value, rate * high / value};
}

std::string repeat_line(const RecordingRequest& request) {
  std::vector<std::string> words = recording_words(request);
  words.insert(words.begin(), "bench");
  words.emplace_back("--");
  words.insert(words.end(), request.command.begin(), request.command.end());
  return command_line(words);
}

}  // namespace

ScenarioResult bench_script(const ScriptBenchRequest& request, double budget, Observer& observer) {
  const RecordingRequest& recording = request.recording;
  ScenarioResult result{.name = name_of_command(recording.command),
                        .setup = "-",
                        .command = repeat_line(recording),
                        .resolved = {{"command", shell_words(recording.command)}},
                        .assurance = no_assurance()};
  result.attempt([&] {
    observer.milestone("timing " + shell_words(recording.command));
    const auto launch = [&](Measure measure) {
      return PacedScript(result.name, shell_words(recording.command), {}, recording, measure);
    };
    const TakenSteps timed = take_steps(launch(Measure::phases), recording.skip,
                                        recording.steps.value_or(kUsualTimedSteps), budget);
    ScriptBench bench{.figures = figures_of(timed.steps)};
    std::ranges::transform(timed.steps, std::back_inserter(bench.step_seconds),
                           &ScriptStep::seconds);
    result.tested = timed.description.value("tested", Json::object());
    result.setup = fmt::format("{} {}, {} steps", result.tested.value("model", "no module"),
                               timed.description.value("precision", ""), timed.steps.size());
    if (result.tested.empty()) {
      result.notices.emplace_back(
          "no call of a model was seen, as when a whole function is compiled; so `forward` "
          "includes the loading of data");
    }
    observer.milestone("running it again, to count its FLOPs");
    try {
      const TakenSteps counted =
          take_steps(launch(Measure::work), recording.skip, std::ssize(timed.steps));
      bench.work = add_counts(bench.figures, timed.steps, counted, request.peak_tflops);
      bench.counted_steps = std::ssize(counted.steps);
    } catch (const RunError& error) {
      result.notices.push_back(fmt::format("its FLOPs could not be counted: {}", error.what()));
    }
    if (bench.work && !bench.work->uncounted.empty()) {
      result.notices.push_back(fmt::format("products within {} are not counted",
                                           fmt::join(bench.work->uncounted, ", ")));
    }
    bench.rate = rate_of(bench.figures, timed.steps);
    result.script_bench = std::move(bench);
  });
  return result;
}

}  // namespace twinstep
