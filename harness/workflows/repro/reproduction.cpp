#include "harness/workflows/repro/reproduction.h"

#include "harness/workflows/judged_run.h"
#include "harness/result/result_json.h"

namespace twinstep {
namespace {

std::string place_of(Stage stage, std::optional<int64_t> step) {
  return fmt::format("{}stage {}", step ? fmt::format("step {}, ", *step) : "", name_of(stage));
}

// Empty if it reproduced.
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

Json losses_of(const ScenarioResult& result) {
  Json losses = Json::array();
  for (const StepResult& step : result.steps) {
    losses.push_back(step.summary.loss ? number_to_json(*step.summary.loss) : Json());
  }
  return losses;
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

std::optional<double> Reproduction::loss_gap() const {
  std::optional<double> gap;
  for (size_t i = 0; i < std::min(fixed.steps.size(), broken.steps.size()); ++i) {
    const std::optional<double>& right = fixed.steps[i].summary.loss;
    const std::optional<double>& wrong = broken.steps[i].summary.loss;
    if (!right || !wrong) continue;
    const double apart = *wrong == *right ? 0 : std::abs(*wrong / *right - 1);
    gap = std::max(gap.value_or(0), std::isnan(apart) ? INFINITY : apart);
  }
  return gap;
}

ScenarioResult Reproduction::result() const {
  ScenarioResult result = broken;
  result.name = scenario.name;
  result.command = command;
  result.resolved = scenario_json(scenario);
  result.notices = fixed.notices;
  result.not_checked = fixed.not_checked;
  result.skipped = !bug.not_applicable.empty();
  result.reason = result.skipped ? bug.not_applicable : failure;
  const auto unfinished = [](const ScenarioResult& run) {
    return run.exit_code != ExitCode::ok && !run.first_divergence;
  };
  result.exit_code = failure.empty()                           ? ExitCode::ok
                     : unfinished(fixed) || unfinished(broken) ? ExitCode::unfinished
                                                               : ExitCode::disagreement;
  result.extra["bug"] = bug;
  if (result.skipped) return result;
  const std::optional<double> gap = loss_gap();
  result.extra["repro"] = {
      {"fixed_verdict", fixed.verdict()},
      {"fixed_divergence", fixed.first_divergence ? Json(*fixed.first_divergence) : Json()},
      {"fixed_losses", losses_of(fixed)},
      {"broken_losses", losses_of(broken)},
      {"loss_gap", gap ? number_to_json(*gap) : Json()},
      {"verdict_without_trigger",
       verdict_without_trigger ? Json(*verdict_without_trigger) : Json()},
      {"seeds", seeds},
      {"caught", caught},
      {"as_declared", as_declared}};
  return result;
}

void to_json(Json& json, const Bug& bug) {
  json = {
      {"family", bug.family}, {"source", bug.source}, {"trigger", bug.trigger}, {"note", bug.note}};
  if (!bug.not_applicable.empty()) {
    json["not_applicable"] = bug.not_applicable;
    return;
  }
  json.update({{"stage", name_of(bug.stage)},
               {"step", bug.step ? Json(*bug.step) : Json()},
               {"says", bug.says},
               {"hidden_by", bug.hidden_by}});
}

}  // namespace twinstep
