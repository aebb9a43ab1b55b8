#include "harness/workflows/run.h"
#include "harness/io/errors.h"
#include "harness/workflows/gate/base.h"
#include "harness/io/process/places.h"
#include "harness/cli/terminal_observer.h"
#include "harness/result/result_json.h"
#include "harness/result/verdict_text.h"
#include "harness/io/stopwatch.h"

namespace twinstep {
namespace {

constexpr double kSecondsOfSteps = 2;       // in a sample; starting its processes takes about one
constexpr double kSecondsOfCommands = 0.2;  // so that very short ones are timed many at once
// Base has hung if its `run` of one scenario takes this much more than head's of all.
constexpr double kPatienceSeconds = 10;
constexpr double kPatienceFactor = 10;

CommandResult conclude(std::vector<ScenarioResult> results, const Json& base) {
  clear_progress();
  fmt::print("{}", format_results(results));
  const std::optional<Answer> answer = overall_answer(results);
  CommandResult result = verdicts(std::move(results));
  result.json["base"] = base;
  result.json["answer"] = answer ? Json(name_of(*answer)) : Json();
  return result;
}

CommandResult gate_commands(const GateOptions& options) {
  const std::string base = options.base_command.value_or("");
  const std::string head = options.head_command.value_or("");
  std::vector<ScenarioResult> results{{.name = "commands",
                                       .setup = "timing alone",
                                       .command = command_line(options.repeat_words(
                                           {"--base-command", base, "--head-command", head})),
                                       .resolved = {{"base_command", base}, {"head_command", head}},
                                       .not_checked = unjudged_stages()}};
  sample_until_decided({{.start_base = [&] { return timed_shell_command("the base command", base); },
               .start_head = [&] { return timed_shell_command("the head command", head); },
               .sample_seconds = kSecondsOfCommands,
               .result = results.data()}},
             options.rules);
  return conclude(std::move(results), {{"command", base}});
}

// Notes what changed. False if base cannot be timed on this scenario: a change that adds a key, or
// mends a wrong result, must not be held up by its base.
bool compare_results(const ProgramOnScenario& base, double patience, const GateRules& rules,
                     ScenarioResult& result) {
  show_progress(result.name + ": running it on base");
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
                  const GateOptions& options, std::vector<ScenarioResult>& results) {
  const auto timed = serves_steps(program) ? timed_step : timed_training;
  std::vector<PairedTiming> timings;
  for (size_t i = 0; i < results.size(); ++i) {
    const ProgramOnScenario base{"base", program, set.file(i), options.overrides};
    const ProgramOnScenario head{"head", own_program(), set.file(i), options.overrides};
    if (!results[i].speed || !compare_results(base, patience, options.rules, results[i])) continue;
    timings.push_back({.start_base = [=] { return timed(base); },
                     .start_head = [=] { return timed(head); },
                     .fresh_processes = timed == timed_step,
                     .sample_seconds = timed == timed_step ? kSecondsOfSteps : 0,
                     .result = &results[i]});
  }
  sample_until_decided(timings, options.rules);
}

}  // namespace

std::vector<std::string> GateOptions::repeat_words(std::vector<std::string> words) const {
  words.insert(words.begin(), "gate");
  words.insert(words.end(), {"--max-slowdown", fmt::format("{:g}%", 100 * rules.max_slowdown),
                             "--budget", fmt::format("{:g}", rules.budget)});
  if (rules.strict) words.emplace_back("--strict");
  return words;
}

CommandResult gate_command(const GateOptions& options) {
  if (options.base_command) return gate_commands(options);

  const std::string revision = options.base.value_or("");
  const Path given = options.base ? Path() : options.base_program.value_or("");
  const std::string commit = options.base ? commit_of(revision) : "";
  const Json base = options.base ? Json{{"revision", revision}, {"commit", commit.substr(0, 12)}}
                                 : Json{{"revision", version_of(given)}, {"program", given}};
  const RunSet set(options);
  const Stopwatch judging;
  std::vector<ScenarioResult> results = set.run();
  const double patience = kPatienceSeconds + kPatienceFactor * judging.seconds();
  for (size_t i = 0; i < results.size(); ++i) {
    results[i].command =
        command_line(options.repeat_words({set.file(i), options.base ? "--base" : "--base-program",
                                           options.base ? commit.substr(0, 12) : given.string()}),
                     options.overrides);
  }
  // Only what is right has been timed beside the reference, and only that is worth a base.
  const auto timed = [](const ScenarioResult& each) { return each.speed.has_value(); };
  if (std::ranges::none_of(results, timed)) {
    for (ScenarioResult& result : results) {
      if (result.skipped) leave_undecided(result, options.rules, "nothing could be timed");
    }
    return conclude(std::move(results), base);
  }
  try {
    clear_progress();
    time_against(options.base ? build_commit(commit) : given, set, patience, options, results);
  } catch (const RunError& error) {
    for (ScenarioResult& result : results) {
      if (timed(result)) result.stop(error);
    }
  }
  return conclude(std::move(results), base);
}

}  // namespace twinstep
