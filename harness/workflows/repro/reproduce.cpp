#include "harness/workflows/repro/reproduce.h"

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
  // Anything can crash, so a crash must be the right one.
  if (bug.stage == Stage::crash && comparison.hint.find(bug.says) == std::string::npos) {
    return fmt::format("it crashed, but without saying \"{}\"", bug.says);
  }
  return "";
}

}  // namespace

Reproduction reproduce(const Scenario& scenario, int64_t seeds, RankPool& pool) {
  Reproduction all{.scenario = scenario, .bug = scenario.bug.value_or(Bug{})};
  if (!all.bug.not_applicable.empty()) return all;
  for (; all.seeds < seeds; ++all.seeds) {
    Scenario twin = scenario;
    twin.training.seed =
        static_cast<int64_t>(twin.training.seed + static_cast<uint64_t>(all.seeds));
    // Loss curves are shown for the first seed. The others stop where the bug has shown.
    Judging judging{.past_divergence = all.seeds == 0};
    ScenarioResult broken = judge_quickly(Job(twin), pool, judging);
    if (all.seeds > 0 && broken.first_divergence) judging.last_step = broken.first_divergence->step;
    twin.fault.clear();
    ScenarioResult fixed = judge_quickly(Job(twin), pool, judging);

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
