#include "harness/result/reproduction_text.h"

#include "harness/result/catalogue.h"
#include "harness/result/verdict_text.h"

#include <fmt/ranges.h>

namespace twinstep {
namespace {

std::string format_gap(std::optional<double> gap) {
  if (!gap) return "-";
  return std::isfinite(*gap) ? fmt::format("{:.3g}%", 100 * *gap) : "not finite";
}

std::string format_curves(const Reproduction& reproduction) {
  Table rows{{"  step"}, {"  fixed loss"}, {"  broken loss"}};
  for (size_t i = 0; i < reproduction.fixed.steps.size(); ++i) {
    const auto cell = [i](const ScenarioResult& run) {
      const auto loss = i < run.steps.size() ? run.steps[i].summary.loss : std::nullopt;
      return loss ? fmt::format("{:.4f}", *loss) : "-";
    };
    rows[0].push_back(std::to_string(i + 1));
    rows[1].push_back(cell(reproduction.fixed));
    rows[2].push_back(cell(reproduction.broken));
  }
  const std::optional<double> gap = reproduction.loss_gap();
  if (!gap || !std::isfinite(*gap)) return format_table(rows);
  return format_table(rows) + (*gap == 0
                                   ? "  the loss curve did not move at all\n"
                                   : "  the loss curve moved by at most " + format_gap(gap) + "\n");
}

std::string format_story(const Reproduction& reproduction) {
  std::string text = format_bug(reproduction.scenario);
  if (reproduction.seeds == 0) return text;
  for (const auto& [name, run] :
       {std::pair{"fixed", &reproduction.fixed}, {"broken", &reproduction.broken}}) {
    const Comparison* closest = run->closest();
    if (run->first_divergence) {
      text += fmt::format("\nThe {} trainer diverges:\n{}\n", name,
                          format_divergence(*run->first_divergence));
    } else if (run->exit_code == ExitCode::ok && closest != nullptr) {
      text += fmt::format(
          "\nThe {} trainer passes, with errors of at most {:.2f} of their allowance.\n", name,
          closest->ratio());
    }
  }
  if (reproduction.verdict_without_trigger) {
    text += fmt::format("\nWithout the trigger ({}), its verdict is: {}.\n",
                        fmt::join(reproduction.bug.hidden_by, " "),
                        *reproduction.verdict_without_trigger);
  }
  text += "\n" + format_curves(reproduction);
  if (reproduction.failure.empty()) return text;
  return text + fmt::format("\nNot reproduced: {}\n  repeat: {}\n", reproduction.failure,
                            reproduction.command);
}

std::vector<std::string> row_of(const Reproduction& reproduction) {
  const std::string& name = reproduction.scenario.name;
  if (reproduction.seeds == 0) return {name, "skipped"};
  const std::optional<Divergence>& divergence = reproduction.broken.first_divergence;
  const double ratio = divergence ? divergence->comparison.ratio() : 0;
  const char* success = is_imitated(reproduction.bug) ? "imitated" : "reproduced";
  std::vector<std::string> row{
      name, reproduction.failure.empty() ? success : "NOT REPRODUCED",
      divergence
          ? fmt::format("step {}, {}", divergence->step, name_of(divergence->comparison.stage))
          : "-",
      ratio > 1 && std::isfinite(ratio) ? fmt::format("{:.3g}", ratio) : "-",
      format_gap(reproduction.loss_gap())};
  if (reproduction.seeds > 1)
    row.push_back(fmt::format("{} of {}", reproduction.caught, reproduction.seeds));
  return row;
}

}  // namespace

std::string format_reproductions(const std::vector<Reproduction>& reproductions, int64_t seeds,
                                 bool failures_only) {
  Table rows{{"name", "verdict", "first divergence", "error/allowed", "loss moved"}};
  if (seeds > 1) rows[0].emplace_back("caught");
  std::string stories;
  std::map<std::string, int> counts;
  for (const Reproduction& each : reproductions) {
    rows.push_back(row_of(each));
    if (!failures_only || !each.failure.empty()) stories += format_story(each) + "\n";
    const std::string verdict = each.result().verdict();
    ++counts[verdict == "pass" && is_imitated(each.bug) ? "imitated" : verdict];
  }
  std::string others;
  for (const char* kind : {"imitated", "skipped"}) {
    if (counts[kind] > 0) others += fmt::format(", {} {}", counts[kind], kind);
  }
  return fmt::format("{}{}\n{} reproduced, {} not{}\n", stories, format_table(rows, {3, 4}),
                     counts["pass"], counts["fail"] + counts["error"], others);
}

}  // namespace twinstep
