#include "harness/result/result.h"

#include "harness/io/errors.h"
#include "harness/result/advice.h"
#include "harness/spec/warning_text.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

namespace twinstep {

ExitCode more_serious(ExitCode a, ExitCode b) {
  using enum ExitCode;
  constexpr std::array kOrder{bad_input, disagreement, unfinished, incomplete, too_slow, ok};
  return *std::min(std::ranges::find(kOrder, a), std::ranges::find(kOrder, b));
}

bool ScenarioResult::add_step(const StepSummary& summary, Comparisons comparisons) {
  const Comparison* worst = most_telling(comparisons);
  const bool passes = worst != nullptr && worst->passes();
  if (!passes) {
    diverge(summary.step, worst != nullptr
                              ? *worst
                              : Comparison{.error = INFINITY, .hint = "nothing was compared"});
  }
  add_unjudged_step(summary);
  steps.back().comparisons = std::move(comparisons);
  return passes;
}

void ScenarioResult::add_unjudged_step(const StepSummary& summary) {
  std::erase_if(steps, [&](const StepResult& step) { return step.summary.step >= summary.step; });
  steps.push_back({summary});
}

void ScenarioResult::diverge(int64_t step, Comparison comparison) {
  first_divergence = {step, std::move(comparison)};
  exit_code = more_serious(exit_code, ExitCode::disagreement);
}

void ScenarioResult::require_speedup(std::optional<double> wanted) {
  if (!wanted || !speed || !speed->speedup || speed->speedup->high >= *wanted) return;
  exit_code = more_serious(exit_code, ExitCode::too_slow);
  reason = fmt::format("too slow: the speed-up is at most {:.2f}, and expect.min_speedup is {}",
                       speed->speedup->high, *wanted);
}

void ScenarioResult::meet(const Demands& demands) {
  if (skipped || more_serious(exit_code, ExitCode::incomplete) != ExitCode::incomplete) return;
  std::vector<std::string> reasons;
  for (const Stage stage : demands.required.value_or(assurance.inconclusive)) {
    const auto why = assurance.reasons.find(stage);
    if (why == assurance.reasons.end()) continue;
    reasons.push_back(fmt::format("{} was not checked: {}", name_of(stage), why->second));
    exit_code = ExitCode::incomplete;
  }
  for (const TrainerPart part : demands.defined) {
    if (assurance.oracles.of(part) < Oracle::own) continue;
    reasons.push_back(fmt::format("the {} was not held against a definition; give one with {}",
                                  name_of(part), flags_that_define(part)));
    exit_code = ExitCode::incomplete;
  }
  if (demands.strict && !assurance.warnings.empty()) {
    reasons.insert(reasons.begin(), kStrictReason);
    exit_code = ExitCode::disagreement;
  }
  if (!reasons.empty()) reason = fmt::format("{}", fmt::join(reasons, "\n"));
}

void ScenarioResult::stop(const std::exception& error) {
  reason = message_of(error);
  const bool bad_input = dynamic_cast<const InputError*>(&error) != nullptr;
  exit_code = more_serious(exit_code, bad_input ? ExitCode::bad_input : ExitCode::unfinished);
  if (dynamic_cast<const RankFailure*>(&error) != nullptr && !first_divergence) {
    const int64_t step = steps.empty() ? 1 : steps.back().summary.step + 1;
    first_divergence = {step, {.stage = Stage::crash, .hint = reason}};
  }
}

bool ScenarioResult::attempt(const std::function<void()>& body) {
  try {
    body();
    return true;
  } catch (const InputError&) {
    throw;
  } catch (const std::exception& error) {
    stop(error);
    return false;
  }
}

std::string ScenarioResult::verdict() const {
  if (exit_code == ExitCode::ok) return skipped ? "skipped" : "pass";
  if (exit_code == ExitCode::incomplete) return "incomplete";
  return exit_code == ExitCode::disagreement || exit_code == ExitCode::too_slow ? "fail" : "error";
}

std::optional<double> ScenarioResult::final_loss() const {
  for (const StepResult& step : std::views::reverse(steps)) {
    if (step.summary.loss) return step.summary.loss;
  }
  return earlier_loss;
}

const Comparison* ScenarioResult::closest() const {
  const Comparison* closest = nullptr;
  for (const StepResult& step : steps) {
    const Comparison* worst = worst_of(step.comparisons);
    if (worst != nullptr && (closest == nullptr || worst->ratio() > closest->ratio()))
      closest = worst;
  }
  return closest;
}

Assurance no_assurance() {
  constexpr auto kStages = names_of(Stage{});
  return {.not_checked = {kStages.begin(), kStages.begin() + static_cast<int>(Stage::crash)}};
}

ExitCode exit_code_of(const std::vector<ScenarioResult>& results) {
  ExitCode code = ExitCode::ok;
  for (const ScenarioResult& result : results) code = more_serious(code, result.exit_code);
  return code;
}

std::optional<Answer> overall_answer(const std::vector<ScenarioResult>& results) {
  std::optional<Answer> worst;
  for (const ScenarioResult& result : results) {
    if (result.gate) worst = std::max(worst.value_or(Answer::faster), result.gate->answer);
  }
  return worst;
}

}  // namespace twinstep
