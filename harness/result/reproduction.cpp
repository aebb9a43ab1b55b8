#include "harness/result/reproduction.h"

#include "harness/result/catalogue.h"
#include "harness/result/result_json.h"

#include <cmath>

namespace twinstep {
namespace {

Json losses_of(const ScenarioResult& result) {
  Json losses = Json::array();
  for (const StepResult& step : result.steps) {
    losses.push_back(step.summary.loss ? number_to_json(*step.summary.loss) : Json());
  }
  return losses;
}

}  // namespace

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
  result.assurance.not_checked = fixed.assurance.not_checked;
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
      {"broken_verdict", broken.verdict()},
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

}  // namespace twinstep
