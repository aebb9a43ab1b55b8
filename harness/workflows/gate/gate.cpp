#include "harness/workflows/gate/gate.h"

#include "harness/io/errors.h"
#include "harness/io/process/places.h"
#include "harness/io/stopwatch.h"
#include "harness/result/result_json.h"
#include "harness/workflows/check/check.h"
#include "harness/workflows/command_line.h"
#include "harness/workflows/gate/base.h"
#include "harness/workflows/gate/script_gate.h"

namespace twinstep {
namespace {

// The length of a sample.
constexpr double kSecondsOfSteps = 0.5;
constexpr double kSecondsOfCommands = 0.2;  // a very short command runs many times
// Base counts as hung if its `run` of one scenario takes longer than kPatienceSeconds +
// kPatienceFactor * (head's time for all scenarios).
constexpr double kPatienceSeconds = 10;
constexpr double kPatienceFactor = 10;

/// The command line that repeats a gate: these words, with the request's rules and overrides.
std::string gate_command_line(const GateRequest& request, std::vector<std::string> words) {
  const GateRules& rules = request.rules;
  words.insert(words.begin(), "gate");
  words.insert(words.end(), {"--max-slowdown", fmt::format("{:g}%", 100 * rules.max_slowdown),
                             "--budget", fmt::format("{:g}", rules.budget)});
  if (rules.strict) words.emplace_back("--strict");
  return command_line(words, request.overrides);
}

GateOutcome gate_commands(const GateRequest& request, Observer& observer) {
  const std::string base = request.base_command.value_or("");
  const std::string head = request.head_command.value_or("");
  if (request.judge) {
    std::vector<std::string> words = recording_words(request.recording);
    words.insert(words.begin(), {"--judge", "--base-command", base, "--head-command", head});
    std::ranges::copy(demand_words(request.demands), std::back_inserter(words));
    ScenarioResult result = gate_scripts(request, observer);
    result.command = gate_command_line(request, words);
    return {.scenarios = {std::move(result)}, .base = {{"command", base}}};
  }
  std::vector<ScenarioResult> results{
      {.name = "commands",
       .setup = "timing alone",
       .command = gate_command_line(request, {"--base-command", base, "--head-command", head}),
       .resolved = {{"base_command", base}, {"head_command", head}},
       .assurance = no_assurance()}};
  sample_until_decided(
      {{.start_base = [&] { return timed_shell_command("the base command", base); },
        .start_head = [&] { return timed_shell_command("the head command", head); },
        .sample_seconds = kSecondsOfCommands,
        .result = results.data()}},
      request.rules, observer);
  return {.scenarios = std::move(results), .base = {{"command", base}}};
}

// Runs the scenario on base, and notes in `result` how head's figures differ. False if base cannot
// be timed on this scenario: a change that adds a key, or mends a wrong result, must not be held up
// by its base.
bool compare_results(const ProgramOnScenario& base, double patience, const GateRules& rules,
                     ScenarioResult& result) {
  const Json document = run_result_of(base, patience);
  const Json before = document.at("scenarios").empty() ? document : document["scenarios"][0];
  if (before.contains("speed")) {
    const Json after = result_json({result})["scenarios"][0];
    result.gate = {.changes = changes_between(before, after)};
    if (before.value("weights_sha256", "") != result.weights_sha256) {
      result.notices.emplace_back("its last weights are not base's, bit for bit");
    }
    return true;
  }
  const Json reason = before.value("reason", Json());
  leave_undecided(result, rules,
                  reason.is_string() ? "base cannot run it: " + reason.get<std::string>()
                                     : "base gets it wrong, so its time says nothing");
  return false;
}

void time_against(const Path& program, const RunSet& set, double patience,
                  const GateRequest& request, Observer& observer,
                  std::vector<ScenarioResult>& results) {
  if (!serves_steps(program)) {
    throw InputError("{}: this base cannot take single steps; name release 0.2.0 or a later one",
                     program.string());
  }
  std::vector<PairedTiming> timings;
  for (size_t i = 0; i < results.size(); ++i) {
    const ProgramOnScenario base{"base", program, set.file(i), request.overrides};
    const ProgramOnScenario head{"head", own_program(), set.file(i), request.overrides};
    if (!results[i].speed) continue;
    observer.progress(results[i].name + ": running it on base");
    if (!compare_results(base, patience, request.rules, results[i])) continue;
    timings.push_back({.start_base = [=] { return timed_step(base); },
                       .start_head = [=] { return timed_step(head); },
                       .fresh_processes = true,
                       .sample_seconds = kSecondsOfSteps,
                       .result = &results[i]});
  }
  sample_until_decided(timings, request.rules, observer);
}

}  // namespace

GateOutcome run_gate(const GateRequest& request, Observer& observer) {
  if (request.base_command) return gate_commands(request, observer);

  const std::string revision = request.base.value_or("");
  const Path given = request.base ? Path() : request.base_program.value_or("");
  const std::string commit = request.base ? commit_of(revision) : "";
  const Json base = request.base ? Json{{"revision", revision}, {"commit", commit.substr(0, 12)}}
                                 : Json{{"revision", version_of(given)}, {"program", given}};
  const RunSet set(request);
  const Stopwatch judging;
  std::vector<ScenarioResult> results = set.run(observer);
  const double patience = kPatienceSeconds + kPatienceFactor * judging.seconds();
  for (size_t i = 0; i < results.size(); ++i) {
    results[i].command =
        gate_command_line(request, {set.file(i), request.base ? "--base" : "--base-program",
                                    request.base ? commit.substr(0, 12) : given.string()});
  }
  // Only a timed scenario that passed has a speed. If there is none, base need not be built.
  const auto timed = [](const ScenarioResult& each) { return each.speed.has_value(); };
  if (std::ranges::none_of(results, timed)) {
    for (ScenarioResult& result : results) {
      if (result.skipped) leave_undecided(result, request.rules, "nothing could be timed");
    }
    return {.scenarios = std::move(results), .base = base};
  }
  try {
    observer.end_progress();  // building base writes to the terminal
    time_against(request.base ? build_commit(commit) : given, set, patience, request, observer,
                 results);
  } catch (const RunError& error) {
    for (ScenarioResult& result : results) {
      if (timed(result)) result.stop(error);
    }
  }
  return {.scenarios = std::move(results), .base = base};
}

}  // namespace twinstep
