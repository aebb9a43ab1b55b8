#include "harness/result/verdict_text.h"

#include "harness/result/advice.h"
#include "harness/result/summary.h"
#include "harness/spec/warning_text.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <ranges>

namespace twinstep {
namespace {

using Row = std::vector<std::string>;

// What a user might take for checked. The other stages have nothing to check where they lack input.
const char* subject_of(Stage stage) {
  if (stage == Stage::data) return "that the batches are the data that was meant";
  return stage == Stage::counters ? "that the learning rate follows its schedule" : nullptr;
}

std::string describe_not_checked(const ScenarioResult& result) {
  std::vector<std::string> stages;
  std::vector<std::string> tensors;
  std::string text;
  for (const std::string& name : result.assurance.not_checked) {
    if (name.find('/') != std::string::npos) tensors.push_back(name);
  }
  for (const auto& [stage, why] : result.assurance.reasons) {
    const std::string line = fmt::format("{} was not checked: {}", name_of(stage), why);
    if (result.reason.find(line) != std::string::npos) continue;
    if (stage == Stage::gradient || stage == Stage::update) text += fmt::format("  {}\n", line);
    if (const char* what = subject_of(stage)) stages.emplace_back(what);
  }
  if (!stages.empty()) text += fmt::format("  not checked: {}\n", fmt::join(stages, "; "));
  if (tensors.empty()) return text;
  const bool fp32 = result.resolved.value("precision", "") == "fp32";
  return text + fmt::format(
                    "  not checked, too small beside the rounding noise or out of the oracle's "
                    "reach: {}{}\n",
                    some_of(tensors), fp32 ? "" : "; run in fp32 to decide");
}

std::string shown_verdict(const ScenarioResult& result) {
  std::string verdict = result.verdict();
  // In `repro`, a divergence is what should happen.
  if (verdict == "pass" && result.first_divergence) verdict = "reproduced";
  if (result.exit_code != ExitCode::ok) std::ranges::transform(verdict, verdict.begin(), ::toupper);
  return verdict;
}

Row verdict_cells(const ScenarioResult& result) {
  const Comparison* closest =
      result.first_divergence ? &result.first_divergence->comparison : result.closest();
  std::string nearest = "-";
  if (closest != nullptr && closest->stage != Stage::crash) {
    nearest = fmt::format(fmt::runtime(closest->passes() ? "{:.2f} {}" : "{:.3g} {}"),
                          closest->ratio(), name_of(closest->stage));
  }
  return {result.name, shown_verdict(result), result.setup, nearest};
}

Row speed_cells(const ScenarioResult& result) {
  if (!result.speed || !result.speed->speedup) return {"-", "-"};
  return {format_speedup(*result.speed->speedup),
          with_commas(std::llround(result.speed->tokens_per_second))};
}

Row gate_cells(const ScenarioResult& result) {
  if (!result.gate) return {"-", "-", "-"};
  return {format_time_ratio(*result.gate), std::to_string(result.gate->samples.size()),
          name_of(result.gate->answer)};
}

std::string format_place(const Divergence& divergence) {
  const Comparison& comparison = divergence.comparison;
  std::string text = fmt::format("step {}, stage {}", divergence.step, name_of(comparison.stage));
  if (const auto& module = comparison.module) {
    text += fmt::format(
        ", {} of {}", name_of(module->direction),
        module->name.empty() ? "the model's outermost module" : "module " + module->name);
  }
  return comparison.tensor.empty() ? text : text + ", tensor " + comparison.tensor;
}

}  // namespace

Table verdict_table(const std::vector<ScenarioResult>& results) {
  Table rows{{"name", "verdict", "setup", "error/allowed"}};
  for (const ScenarioResult& result : results) rows.push_back(verdict_cells(result));
  const auto add_columns = [&](const Row& heading, Row (*cells_of)(const ScenarioResult&)) {
    for (size_t i = 0; i < rows.size(); ++i) {
      std::ranges::copy(i == 0 ? heading : cells_of(results[i - 1]), std::back_inserter(rows[i]));
    }
  };
  if (overall_answer(results)) {
    add_columns({"time, head/base [95%]", "samples", "answer"}, gate_cells);
  } else if (std::ranges::any_of(results,
                                 [](const auto& each) { return each.speed.has_value(); })) {
    add_columns({"speed-up [95%]", "tokens/s"}, speed_cells);
  }
  return rows;
}

std::string format_divergence(const Divergence& divergence) {
  const Comparison& comparison = divergence.comparison;
  std::string text = "  " + format_place(divergence);
  if (comparison.stage == Stage::crash) return text + "\n  " + comparison.hint;
  text += fmt::format("\n  {}: error {:.3g}, allowed {:.3g}", comparison.quantity, comparison.error,
                      comparison.allowed);
  if (std::isfinite(comparison.ratio())) {
    text += fmt::format(" ({:.3g} times the allowance)", comparison.ratio());
    if (comparison.size > 0)
      text += fmt::format(", {:.3g}% of its size", 100 * comparison.error / comparison.size);
  }
  if (!comparison.tokens.empty()) text += "\n  wrong " + comparison.tokens;
  if (!comparison.hint.empty()) text += "\n  " + comparison.hint;
  if (comparison.cause) text += "\n  cause: " + name_of(*comparison.cause);
  if (!comparison.site.empty()) text += "\n  where: " + comparison.site;
  return text;
}

std::string format_cause(const ScenarioResult& result) {
  if (!result.reason.empty() || !result.first_divergence) {
    return result.reason.substr(0, result.reason.find('\n'));
  }
  const std::string& hint = result.first_divergence->comparison.hint;
  return format_place(*result.first_divergence) + (hint.empty() ? "" : ": " + hint);
}

std::string format_details(const ScenarioResult& result) {
  std::string text;
  for (const std::string& notice : result.notices) text += fmt::format("  note: {}\n", notice);
  if (result.first_divergence && result.first_divergence->comparison.stage != Stage::crash) {
    text += format_divergence(*result.first_divergence) + "\n";
    text += fmt::format("  next: {}\n", what_to_try_next(result.first_divergence->comparison));
  } else if (result.verdict() == "pass" || result.verdict() == "incomplete") {
    text += describe_not_checked(result);
  }
  for (const std::string& line : lines_of(result.assurance.warnings))
    text += fmt::format("  warning: {}\n", line);
  if (result.gate) text += format_scripts(result.gate->scripts) + format_time_changes(*result.gate);
  if (result.script_bench) text += format_script_bench(*result.script_bench);
  if (result.gate && result.gate->changes) text += format_changes(*result.gate->changes);
  for (const auto& line : std::views::split(result.reason, '\n'))
    text += fmt::format("  {}\n", fmt::join(line, ""));
  if (result.exit_code != ExitCode::ok && !result.command.empty())
    text += fmt::format("  repeat: {}\n", result.command);
  return text;
}

std::string format_tally(const std::vector<ScenarioResult>& results) {
  std::map<std::string, int> counts;
  for (const ScenarioResult& result : results) ++counts[result.verdict()];
  std::string text = fmt::format("{} passed, {} failed", counts["pass"], counts["fail"]);
  if (counts["incomplete"] > 0) text += fmt::format(", {} incomplete", counts["incomplete"]);
  if (counts["error"] > 0) text += fmt::format(", {} could not finish", counts["error"]);
  if (counts["skipped"] > 0) text += fmt::format(", {} skipped", counts["skipped"]);
  if (const auto answer = overall_answer(results)) {
    text += fmt::format("; head against base: {}", name_of(*answer));
  }
  return text;
}

std::string format_results(const std::vector<ScenarioResult>& results) {
  constexpr size_t kCountColumn = 5;  // tokens/s, or samples
  std::string text = format_summary(results);
  if (!text.empty()) {
    const ScenarioResult overall{.exit_code = exit_code_of(results)};
    const auto fails_by_a_warning = [](const ScenarioResult& each) {
      return each.exit_code == ExitCode::disagreement && each.reason.starts_with(kStrictReason);
    };
    if (std::ranges::any_of(results, fails_by_a_warning))
      text = fmt::format("{}; {}", kStrictReason, text);
    text = fmt::format("{}: {}\n\n", shown_verdict(overall), text);
  }
  text += format_table(verdict_table(results), {kCountColumn});
  for (const ScenarioResult& result : results) {
    const std::string details = format_details(result);
    if (!details.empty())
      text += fmt::format("\n{} ({})\n{}", result.name, result.verdict(), details);
  }
  return fmt::format("{}\n{}\n", text, format_tally(results));
}

}  // namespace twinstep
