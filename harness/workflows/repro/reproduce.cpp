#include "harness/workflows/repro/reproduce.h"

#include "harness/io/errors.h"
#include "harness/io/process/places.h"
#include "harness/io/process/python.h"
#include "harness/io/process/shell.h"
#include "harness/workflows/check/check.h"
#include "harness/workflows/judged_run.h"

namespace twinstep {
namespace {

std::string place_of(Stage stage, std::optional<int64_t> step) {
  return fmt::format("{}stage {}", step ? fmt::format("step {}, ", *step) : "", name_of(stage));
}

// Why the bug did not reproduce as its scenario declares. Empty if it did.
std::string why_not(const Bug& bug, const ScenarioResult& fixed, const ScenarioResult& broken) {
  if (fixed.exit_code != ExitCode::ok) {
    return fixed.first_divergence ? "the fixed trainer fails too" : fixed.reason;
  }
  if (!broken.first_divergence) {
    return broken.reason.empty() ? "the broken trainer was not caught" : broken.reason;
  }
  const auto& [step, comparison] = *broken.first_divergence;
  if (comparison.stage != bug.stage || step != bug.step.value_or(step)) {
    return fmt::format("it shows at {}, and should at {}", place_of(comparison.stage, step),
                       place_of(bug.stage, bug.step));
  }
  if (bug.module && comparison.module != bug.module) {
    return fmt::format("it names {}, and should name the {} of {}",
                       comparison.module ? comparison.module->name : "no module",
                       name_of(bug.module->direction), bug.module->name);
  }
  // Anything can crash, so a crash must be the right one.
  if (bug.stage == Stage::crash && comparison.hint.find(bug.says) == std::string::npos) {
    return fmt::format("it crashed, but without saying \"{}\"", bug.says);
  }
  return "";
}

// Beside the bug's file, or else among those that come with the program.
Path script_of(const Scenario& scenario, const Bug& bug) {
  for (const Path& folder :
       {scenario.file.parent_path(), shipped_recorder().parent_path() / "bugs"}) {
    if (std::filesystem::is_regular_file(folder / bug.script)) return folder / bug.script;
  }
  throw InputError("{}: there is no script {} beside it", scenario.file.string(), bug.script);
}

ScenarioResult check_script(const Scenario& scenario, const Bug& bug, bool broken) {
  const TemporaryFolder checkpoints;
  const auto command = [&](std::vector<std::string> words) {
    words.insert(words.begin(), {python_with_torch().value_or(""), script_of(scenario, bug),
                                 "--seed", std::to_string(scenario.training.seed)});
    return words;
  };
  std::vector<std::string> flags;
  if (broken) flags.emplace_back("--broken");
  if (bug.against == ScriptOracle::resume)
    flags.insert(flags.end(), {"--folder", checkpoints.path()});
  CheckRequest request{.recording = {.command = command(flags)}};
  if (bug.against == ScriptOracle::resume) {
    request.recording.resume = shell_words(command(flags)) + " --resume";
  } else {
    request.recording.base = shell_words(command({"--plain"}));
  }
  Observer silent;
  return check_trainer(request, silent);
}

}  // namespace

bool may_show_only_unrecorded(const Scenario& scenario) {
  return scenario.training.zero.overlaps_update() && scenario.bug &&
         scenario.bug->stage == Stage::state;
}

Reproduction reproduce(const Scenario& scenario, int64_t seeds, RankPool& pool) {
  Reproduction all{.scenario = scenario, .bug = scenario.bug.value_or(Bug{})};
  if (!all.bug.not_applicable.empty()) return all;
  for (; all.seeds < seeds; ++all.seeds) {
    Scenario twin = scenario;
    twin.training.seed =
        static_cast<int64_t>(twin.training.seed + static_cast<uint64_t>(all.seeds));
    // Loss curves are shown for the first seed. The others stop where the bug has shown.
    Judging judging{.past_divergence = all.seeds == 0};
    const bool repeat = may_show_only_unrecorded(scenario);
    const auto judge = [&](bool broken) {
      return all.bug.script.empty() ? judge_quickly(Job(twin), pool, judging, repeat)
                                    : check_script(twin, all.bug, broken);
    };
    ScenarioResult broken = judge(/*broken=*/true);
    if (all.seeds > 0 && broken.first_divergence && !repeat)
      judging.last_step = broken.first_divergence->step;
    twin.fault.clear();
    ScenarioResult fixed = judge(/*broken=*/false);

    const std::string failure = why_not(all.bug, fixed, broken);
    all.caught += fixed.exit_code == ExitCode::ok && broken.first_divergence ? 1 : 0;
    all.as_declared += failure.empty() ? 1 : 0;
    if (all.seeds > 0 && (failure.empty() || !all.failure.empty())) continue;
    all.fixed = std::move(fixed);
    all.broken = std::move(broken);
    all.failure = failure;
    if (!failure.empty() && seeds > 1)
      all.failure += fmt::format(", with seed {}", twin.training.seed);
  }
  return all;
}

}  // namespace twinstep
