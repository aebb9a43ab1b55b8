#include "harness/workflows/gate/script_gate.h"

#include "harness/input/trace/trace.h"
#include "harness/io/errors.h"
#include "harness/workflows/check/check.h"
#include "harness/workflows/gate/script_counts.h"
#include "harness/workflows/gate/script_sampler.h"

namespace twinstep {
namespace {

// Counting stops after this long, since a few steps give the share of padding.
constexpr double kCountingSeconds = 2;

ScriptFigures counted_figures(const char* name, const TimedScript& script,
                              const GateRequest& request, std::vector<std::string>& notices) {
  ScriptFigures figures = figures_of(script.steps);
  figures.command = script.command;
  try {
    const TakenSteps counted = take_steps(
        PacedScript(name, script.command, script.data_ranks, request.recording, Measure::work), 0,
        std::ssize(script.steps), kCountingSeconds);
    add_counts(figures, script.steps, counted, request.peak_tflops);
  } catch (const RunError& error) {
    notices.push_back(fmt::format("{}'s FLOPs could not be counted: {}", name, error.what()));
  }
  return figures;
}

}  // namespace

ScenarioResult gate_scripts(const GateRequest& request, Observer& observer) {
  const TemporaryFolder scratch;
  CheckRequest check{
      .recording = request.recording, .out = scratch.path() / "trace", .demands = request.demands};
  check.recording.base = request.base_command.value_or("");
  check.recording.command = in_shell(request.head_command.value_or(""));
  ScenarioResult result = check_trainer(check, observer);
  if (result.exit_code != ExitCode::ok && result.exit_code != ExitCode::incomplete) return result;

  const Trace trace(check.out);
  std::array<TimedScript, 2> scripts{
      TimedScript{.command = check.recording.base},
      TimedScript{
          .command = request.head_command.value_or(""),
          .data_ranks =
              trace.read_step_without_tensors(trace.first_step()).observed.layout.data_ranks}};
  sample_until_decided({{.take_turns = script_sampler(scripts, request.recording, result.notices),
                         .result = &result}},
                       request.rules, observer);
  if (result.gate && !scripts[0].steps.empty()) {
    observer.milestone("counting tokens and FLOPs");
    result.gate->scripts = {counted_figures("base", scripts[0], request, result.notices),
                            counted_figures("head", scripts[1], request, result.notices)};
    if (result.gate->answer != Answer::same) {
      observer.milestone("timing the modules");
      result.gate->modules = profile_modules(scripts, request.recording, result.notices);
    }
  }
  return result;
}

}  // namespace twinstep
