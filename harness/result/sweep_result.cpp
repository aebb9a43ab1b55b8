#include "harness/result/sweep_result.h"

#include "harness/result/verdict_text.h"

#include <fmt/format.h>

namespace twinstep {
namespace {

std::string format_share(int64_t part, int64_t whole) {
  if (whole == 0) return "-";
  return fmt::format("{:.1f}%", 100 * static_cast<double>(part) / static_cast<double>(whole));
}

}  // namespace

void SweepTally::add(const ScenarioResult& result) {
  ++scenarios;
  if (result.exit_code != ExitCode::ok) {
    ++failed;
    return;
  }
  with_not_checked += result.assurance.not_checked.empty() ? 0 : 1;
  for (const StepResult& step : result.steps) {
    comparisons += std::ssize(step.comparisons);
    undecided += std::ranges::count_if(step.comparisons, &Comparison::undecided);
  }
  if (const Comparison* closest = result.closest()) worst = std::max(worst, closest->ratio());
}

Json sweep_json(const SweepResult& sweep) {
  Json json{{"seed", sweep.seed}, {"by_precision", Json::object()}};
  for (const auto& [precision, tally] : sweep.by_precision) {
    json["by_precision"][precision] = {{"scenarios", tally.scenarios},
                                       {"failed", tally.failed},
                                       {"with_not_checked", tally.with_not_checked},
                                       {"comparisons", tally.comparisons},
                                       {"comparisons_not_checked", tally.undecided},
                                       {"worst_ratio", tally.worst}};
  }
  return json;
}

std::string format_sweep(const SweepResult& sweep) {
  Table rows{{"precision", "scenarios", "failed", "worst error/allowed", "comparisons not checked",
              "scenarios with any"}};
  for (const auto& [precision, tally] : sweep.by_precision) {
    rows.push_back({precision, with_commas(tally.scenarios), with_commas(tally.failed),
                    fmt::format("{:.2f}", tally.worst),
                    format_share(tally.undecided, tally.comparisons),
                    format_share(tally.with_not_checked, tally.scenarios - tally.failed)});
  }
  std::string text = format_table(rows, {1, 2, 3, 4, 5});
  int64_t failed = 0;
  for (const ScenarioResult& result : sweep.scenarios) {
    if (result.exit_code == ExitCode::ok) continue;
    ++failed;
    text += fmt::format("\n{} ({}), shrunk: {}\n{}\n  repeat: {}\n", result.name, result.verdict(),
                        result.setup,
                        result.first_divergence ? format_divergence(*result.first_divergence)
                                                : "  " + result.reason,
                        result.command);
  }
  text += fmt::format("\n{} passed, {} failed\n", std::ssize(sweep.scenarios) - failed, failed);
  if (failed == 0 && !sweep.fault.empty()) {
    text += fmt::format("none of them met the trigger of {}; raise --count\n", sweep.fault);
  }
  return text;
}

}  // namespace twinstep
