#include "harness/workflows/gate/script_gate.h"

#include "harness/input/trace/trace.h"
#include "harness/io/errors.h"
#include "harness/spec/families/model_config.h"
#include "harness/timing/ceiling.h"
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
  ScriptFigures figures = script.figures;
  const std::optional<ModelSpec> model = countable_model(trace);
  const auto counter = model ? std::optional(optimized::FlopCounter(*model)) : std::nullopt;
  double seconds = 0;
  double tokens = 0;
  double flops = 0;
  for (const ScriptStep& step : script.steps) {
    seconds += step.seconds;
    for (const auto& [length, targets] : step.documents) {
      tokens += static_cast<double>(length);
      if (counter) flops += counter->of_document(length, targets).needed.approximate();
    }
    figures.ranks = step.ranks;
    figures.peak_resident_bytes = std::max(figures.peak_resident_bytes, step.resident_bytes);
    if (step.gpu_bytes > 0)
      figures.peak_gpu_bytes = std::max(figures.peak_gpu_bytes.value_or(0), step.gpu_bytes);
  }
  figures.step_seconds = seconds / static_cast<double>(script.steps.size());
  if (tokens > 0) figures.tokens_per_second = tokens / seconds;
  if (flops == 0) return figures;
  figures.needed_flops_per_second = flops / seconds;
  if (peak_tflops) {
    figures.utilisation =
        flops / seconds / (*peak_tflops * 1e12 * static_cast<double>(figures.ranks));
  } else if (!figures.peak_gpu_bytes) {
    figures.utilisation =
        flops / seconds / ceiling_of_run({.precision = trace.subject().precision});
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
      TimedScript{.figures = {.command = check.recording.base}},
      TimedScript{
          .figures = {.command = request.head_command.value_or("")},
          .data_ranks =
              trace.read_step_without_tensors(trace.first_step()).observed.layout.data_ranks}};
  sample_until_decided({{.take_turns = script_sampler(scripts, request.recording, result.notices),
                         .result = &result}},
                       request.rules, observer);
  if (result.gate && !scripts[0].steps.empty()) {
    result.gate->scripts = {figures_of(scripts[0], trace, request.peak_tflops),
                            figures_of(scripts[1], trace, request.peak_tflops)};
  }
  return result;
}

}  // namespace twinstep
