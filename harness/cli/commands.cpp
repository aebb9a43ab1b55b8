#include "harness/cli/commands.h"

#include "harness/cli/streams.h"
#include "harness/cli/terminal_observer.h"
#include "harness/io/errors.h"
#include "harness/result/catalogue.h"
#include "harness/result/reproduction_text.h"
#include "harness/result/result_json.h"
#include "harness/result/verdict_text.h"
#include "harness/result/watch_result.h"
#include "harness/workflows/command_line.h"
#include "harness/workflows/gate/step_server.h"
#include "harness/workflows/repro/catalogue.h"

#include <fmt/format.h>

#include <iostream>

namespace twinstep {
namespace {

/// Calls a workflow with its progress on the terminal.
template <typename Workflow, typename Request>
auto with_progress(const Workflow& workflow, const Request& request) {
  TerminalObserver terminal;
  auto result = workflow(request, terminal);
  terminal.end_progress();
  return result;
}

CommandResult verdicts(std::vector<ScenarioResult> results) {
  return {.exit_code = exit_code_of(results),
          .json = result_json(results),
          .results = std::move(results)};
}

CommandResult print_verdicts(std::vector<ScenarioResult> results) {
  print_out("{}", format_results(results));
  return verdicts(std::move(results));
}

}  // namespace

CommandResult run_command(const RunRequest& request) {
  return print_verdicts(with_progress(run_scenarios, request));
}

CommandResult check_command(const CheckRequest& request) {
  return print_verdicts({with_progress(check_trainer, request)});
}

// Its stdout is the command's.
CommandResult watch_command(const WatchRequest& request) {
  WatchOutcome outcome = with_progress(watch_run, request);
  print_error("twinstep: {}", format_watch(outcome.result));
  return {.json = std::move(outcome.result), .own_code = outcome.exit_code};
}

CommandResult repro_command(const ReproRequest& request) {
  const std::vector<Reproduction> reproductions = with_progress(reproduce_bugs, request);
  print_out("{}",
            format_reproductions(reproductions, request.seeds, /*failures_only=*/request.all));
  std::vector<ScenarioResult> results;
  results.reserve(reproductions.size());
  for (const Reproduction& each : reproductions) results.push_back(each.result());
  return verdicts(std::move(results));
}

CommandResult list_bugs_command() {
  const std::vector<Scenario> catalogue = load_catalogue();
  print_out("{}To see one: {}\n", format_catalogue(catalogue), command_line({"repro", "NAME"}));
  return {.json = catalogue_json(catalogue)};
}

CommandResult sweep_command(const SweepRequest& request) {
  const SweepResult sweep = with_progress(run_sweep, request);
  print_out("{}", format_sweep(sweep));
  CommandResult result = verdicts(sweep.scenarios);
  result.json["sweep"] = sweep_json(sweep);
  return result;
}

CommandResult train_command(const TrainRequest& request) {
  const TrainResult result = with_progress(run_training, request);
  if (result.scenario.exit_code == ExitCode::ok) {
    print_out("{}", format_training(result));
  } else {
    print_error("twinstep: {}\n", result.scenario.reason);
  }
  return verdicts({result.scenario});
}

CommandResult bench_command(const BenchRequest& request) {
  if (request.scenario.empty() == request.script.recording.command.empty())
    throw InputError("bench times a scenario file, or a command after --; give one of them");
  const auto of_script = [](const BenchRequest& whole, Observer& observer) {
    return bench_script(whole.script, whole.budget, observer);
  };
  const ScenarioResult result = request.scenario.empty() ? with_progress(of_script, request)
                                                         : with_progress(run_bench, request);
  if (result.script_bench)
    print_out("{}: {}\n\n{}", result.name, result.setup, format_script_bench(*result.script_bench));
  if (result.benchmark) {
    print_out("{}: {}; {}", result.name, result.setup, format_benchmark(*result.benchmark));
  }
  print_out("{}", format_notices(result.notices));
  if (!result.reason.empty()) print_error("twinstep: {}\n", result.reason);
  return verdicts({result});
}

CommandResult gate_command(const GateRequest& request) {
  GateOutcome gate = with_progress(run_gate, request);
  const std::optional<Answer> answer = overall_answer(gate.scenarios);
  CommandResult result = print_verdicts(std::move(gate.scenarios));
  result.json["base"] = gate.base;
  result.json["answer"] = answer ? Json(name_of(*answer)) : Json();
  return result;
}

CommandResult report_command(const ReportRequest& request) {
  const ReportResult report = draw_report(request);
  if (report.exit_code == ExitCode::ok) print_out("report: {}\n", report.written);
  return {.exit_code = report.exit_code};
}

CommandResult pack_command(const PackRequest& request) {
  const PackResult result = count_packed_rows(request);
  print_out("{}", format_pack(result));
  return {.json = pack_json(result)};
}

CommandResult flops_command(const FlopsRequest& request) {
  const FlopsResult result = count_flops(request);
  print_out("{}", format_flops(result));
  return {.json = flops_json(result)};
}

CommandResult memory_command(const MemoryRequest& request) {
  const MemoryResult result = predict_memory(request);
  print_out("{}", format_memory(result));
  return {.json = memory_json(result)};
}

void serve_steps(const std::vector<std::string>& arguments) {
  if (arguments.empty()) return;  // a gate is only asking whether this program serves steps
  StepServer server(arguments[0], {.overrides = {arguments.begin() + 1, arguments.end()}});
  for (std::string line; std::getline(std::cin, line);) {
    print_out("{}\n", to_text(server.take_step()));
    std::fflush(stdout);
  }
}

}  // namespace twinstep
