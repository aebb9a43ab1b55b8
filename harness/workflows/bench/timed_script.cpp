#include "harness/workflows/bench/timed_script.h"

#include "harness/io/errors.h"
#include "harness/io/process/shell.h"
#include "harness/workflows/command_line.h"
#include "harness/workflows/gate/paced_script.h"

#include <fmt/ranges.h>

namespace twinstep {
namespace {

constexpr int64_t kUsualTimedSteps = 20;
// Steps run on for about this long before the script is held, and the budget is looked at.
constexpr double kSecondsBetweenHolds = 2;

struct Taken {
  std::vector<ScriptStep> steps;
  Json description;
};

Taken take_steps(const RecordingRequest& request, Measure measure, int64_t wanted, double budget) {
  PacedScript script(name_of_command(request.command), shell_words(request.command), {}, request,
                     measure);
  script.await_start(INFINITY);  // a hang is found by other means
  if (script.description().empty() && script.has_ended())
    throw RunError("the command took no step: {}", script.why_no_step());
  script.take(1 + request.skip, INFINITY);  // the first makes the optimizer's state
  Taken taken{.description = script.description()};
  for (double spent = 0; std::ssize(taken.steps) < wanted && spent <= budget;) {
    const auto done = static_cast<double>(taken.steps.size());
    const int64_t fit =
        done == 0 ? 1 : std::llround(std::ceil(kSecondsBetweenHolds * done / spent));
    const auto turn = script.take(std::min(fit, wanted - std::ssize(taken.steps)), INFINITY);
    for (const ScriptStep& step : turn) spent += taken.steps.emplace_back(step).seconds;
    if (script.has_ended()) break;
  }
  if (taken.steps.empty())
    throw RunError("a script must take at least {} updates to be timed", 3 + request.skip);
  return taken;
}

// As the model's arguments show them. 1 for a step without text.
double size_of(const ScriptStep& step) {
  int64_t tokens = 0;
  for (const auto& [length, targets] : step.documents) tokens += length;
  return static_cast<double>(std::max<int64_t>(tokens, 1));
}

double size_of(const std::vector<ScriptStep>& steps) {
  double size = 0;
  for (const ScriptStep& step : steps) size += size_of(step);
  return size;
}

// The two runs have the same batches only if the script is seeded, so counts carry over by size.
void add_counts(ScriptBench& bench, const Taken& timed, const Taken& counted,
                std::optional<double> peak_tflops) {
  ScriptWork& work = bench.work.emplace();
  for (const ScriptStep& step : counted.steps) work += step.work;
  bench.counted_steps = std::ssize(counted.steps);
  const double of_a_step =
      size_of(timed.steps) / size_of(counted.steps) / static_cast<double>(timed.steps.size());
  ScriptFigures& figures = bench.figures;
  figures.tokens_per_second.reset();
  if (work.tokens > 0)
    figures.tokens_per_second = static_cast<double>(work.tokens) * of_a_step / figures.step_seconds;
  const std::string precision = timed.description.value("precision", "fp32");
  add_flops(figures, work.needed.approximate() * of_a_step,
            precision == "fp32" ? Precision::fp32 : Precision::bf16, peak_tflops);
}

std::optional<Speedup> rate_of(const ScriptFigures& figures, const std::vector<ScriptStep>& steps) {
  if (steps.size() < 2) return std::nullopt;
  std::vector<TimedPair> pairs;
  pairs.reserve(steps.size());
  for (const ScriptStep& step : steps) pairs.push_back({size_of(step), step.seconds});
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
    const Taken timed =
        take_steps(recording, Measure::phases, recording.steps.value_or(kUsualTimedSteps), budget);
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
      add_counts(bench, timed,
                 take_steps(recording, Measure::work, std::ssize(timed.steps), INFINITY),
                 request.peak_tflops);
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
