#include "harness/workflows/gate/script_gate.h"

#include "harness/input/trace/trace.h"
#include "harness/io/errors.h"
#include "harness/spec/families/model_config.h"
#include "harness/workflows/check/check.h"
#include "harness/workflows/gate/script_sampler.h"
#include "optimized/flops/flop_counter.h"

namespace twinstep {
namespace {

// Where the trace's config is one that we can count, and all of the model is trained.
std::optional<ModelSpec> countable_model(const Trace& trace) {
  if (trace.config().empty()) return std::nullopt;
  try {
    Settings config(trace.config(), "head's config");
    std::vector<std::string> notices;
    const ModelSpec model = read_model_config(config, ConfigUse::count, notices);
    int64_t trained = 0;
    for (const Parameter& each : trace.subject().trained) trained += each.size();
    return trained == parameter_count(model) ? std::optional(model) : std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

ScriptFigures figures_of(const TimedScript& script, const Trace& trace,
                         std::optional<double> peak_tflops) {
  ScriptFigures figures = figures_of(script.steps);
  figures.command = script.command;
  if (const std::optional<ModelSpec> model = countable_model(trace)) {
    const optimized::FlopCounter counter(*model);
    double flops = 0;
    for (const ScriptStep& step : script.steps) {
      for (const auto& [length, targets] : step.documents)
        flops += counter.of_document(length, targets).needed.approximate();
    }
    add_flops(figures, flops / static_cast<double>(script.steps.size()), trace.subject().precision,
              peak_tflops);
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
    result.gate->scripts = {figures_of(scripts[0], trace, request.peak_tflops),
                            figures_of(scripts[1], trace, request.peak_tflops)};
    if (result.gate->answer != Answer::same) {
      observer.milestone("timing the modules");
      result.gate->modules = profile_modules(scripts, request.recording, result.notices);
    }
  }
  return result;
}

}  // namespace twinstep
