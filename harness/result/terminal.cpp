#include "harness/result/terminal.h"

#include <fmt/ranges.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <ranges>
#include <sstream>

namespace twinstep {
namespace {

constexpr size_t kNamesShown = 4;

std::string describe_not_checked(const ScenarioResult& result) {
  std::vector<std::string> stages;
  std::vector<std::string> tensors;
  for (const std::string& name : result.not_checked) {
    (name.find('/') == std::string::npos ? stages : tensors).push_back(name);
  }
  std::string text;
  if (!stages.empty())
    text += fmt::format("  not checked, for lack of input: {}\n", fmt::join(stages, ", "));
  if (tensors.empty()) return text;
  text += fmt::format("  not checked, too small beside the rounding noise: {}",
                      fmt::join(tensors | std::views::take(kNamesShown), ", "));
  if (tensors.size() > kNamesShown)
    text += fmt::format(" and {} more", tensors.size() - kNamesShown);
  return text +
         (result.resolved.value("precision", "") == "fp32" ? "\n" : "; run in fp32 to decide\n");
}

std::string details_of(const ScenarioResult& result) {
  std::string text;
  for (const std::string& notice : result.notices) text += fmt::format("  note: {}\n", notice);
  if (result.first_divergence && result.first_divergence->comparison.stage != Stage::crash) {
    text += format_divergence(*result.first_divergence) + "\n";
  } else if (result.verdict() == "pass") {
    text += describe_not_checked(result);
  }
  if (!result.reason.empty()) text += fmt::format("  {}\n", result.reason);
  if (result.exit_code != ExitCode::ok) text += fmt::format("  repeat: {}\n", result.command);
  if (text.empty()) return text;
  return fmt::format("\n{} ({})\n{}", result.name, result.verdict(), text);
}

std::vector<std::string> row_of(const ScenarioResult& result, bool timed) {
  std::string verdict = result.verdict();
  if (result.exit_code != ExitCode::ok) std::ranges::transform(verdict, verdict.begin(), ::toupper);
  const Comparison* closest =
      result.first_divergence ? &result.first_divergence->comparison : result.closest();
  std::string nearest = "-";
  if (closest != nullptr && closest->stage != Stage::crash) {
    nearest = fmt::format(fmt::runtime(closest->passes() ? "{:.2f} {}" : "{:.3g} {}"),
                          closest->ratio(), name_of(closest->stage));
  }
  std::vector<std::string> row{result.name, verdict, result.setup, nearest};
  if (!timed) return row;
  if (result.speed && result.speed->speedup) {
    row.push_back(format_speedup(*result.speed->speedup));
    row.push_back(with_commas(std::llround(result.speed->tokens_per_second)));
  } else {
    row.insert(row.end(), {"-", "-"});
  }
  return row;
}

}  // namespace

std::string format_table(const std::vector<std::vector<std::string>>& rows,
                         const std::vector<size_t>& right_aligned) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const bool right = std::ranges::count(right_aligned, i) > 0;
      line += fmt::format(fmt::runtime(right ? "{:>{}}  " : "{:<{}}  "), row[i], widths[i]);
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

std::string wrapped(const std::string& text, const std::string& head) {
  constexpr size_t kColumns = 100;
  std::string lines;
  std::string line = head;
  std::istringstream words(text);
  for (std::string word; words >> word; line += word) {
    if (line.size() > head.size() && line.size() + 1 + word.size() > kColumns) {
      lines += std::exchange(line, std::string(head.size(), ' ')) + "\n";
    }
    if (line.size() > head.size()) line += ' ';
  }
  return lines + line + "\n";
}

std::string with_commas(const std::string& digits) {
  std::string text = digits;
  for (auto at = std::ssize(text) - 3; at > 0; at -= 3) text.insert(at, 1, ',');
  return text;
}

std::string in_units(double value, const std::string& unit) {
  constexpr std::array kPrefixes{"", "k", "M", "G", "T", "P", "E", "Z", "Y"};
  size_t power = 0;
  for (; value >= 999.5 && power + 1 < kPrefixes.size(); ++power) value /= 1000;
  return fmt::format("{:.3g} {}{}", value, kPrefixes[power], unit);
}

std::string format_seconds(double seconds) {
  if (seconds >= 1) return fmt::format("{:.2f} s", seconds);
  return fmt::format("{:.{}f} ms", seconds * 1000, seconds >= 0.1 ? 0 : seconds >= 0.01 ? 1 : 2);
}

std::string format_speedup(const Speedup& speedup) {
  return fmt::format("{:.2f}x [{:.2f}, {:.2f}]", speedup.value, speedup.low, speedup.high);
}

std::string format_divergence(const Divergence& divergence) {
  const Comparison& comparison = divergence.comparison;
  std::string text = fmt::format("  step {}, stage {}", divergence.step, name_of(comparison.stage));
  if (comparison.stage == Stage::crash) return text + "\n  " + comparison.hint;
  if (!comparison.tensor.empty()) text += ", tensor " + comparison.tensor;
  text += fmt::format("\n  {}: error {:.3g}, allowed {:.3g}", comparison.quantity, comparison.error,
                      comparison.allowed);
  if (std::isfinite(comparison.ratio())) {
    text += fmt::format(" ({:.3g} times the allowance)", comparison.ratio());
  }
  if (!comparison.hint.empty()) text += "\n  " + comparison.hint;
  return text;
}

std::string format_results(const std::vector<ScenarioResult>& results) {
  const bool timed =
      std::ranges::any_of(results, [](const auto& result) { return result.speed.has_value(); });
  std::vector<std::vector<std::string>> rows{{"name", "verdict", "setup", "error/allowed"}};
  if (timed) rows[0].insert(rows[0].end(), {"speed-up [95%]", "tokens/s"});
  std::string details;
  std::map<std::string, int> counts;
  for (const ScenarioResult& result : results) {
    rows.push_back(row_of(result, timed));
    details += details_of(result);
    ++counts[result.verdict()];
  }
  std::string closing = fmt::format("{} passed, {} failed", counts["pass"], counts["fail"]);
  if (counts["error"] > 0) closing += fmt::format(", {} could not finish", counts["error"]);
  if (counts["skipped"] > 0) closing += fmt::format(", {} skipped", counts["skipped"]);
  return fmt::format("{}{}\n{}\n", format_table(rows, {5}), details, closing);
}

void show_progress(const std::string& text) {
  winsize size{};
  if (isatty(STDERR_FILENO) == 0 || ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0 ||
      size.ws_col < 2) {
    fmt::print(stderr, "{}\n", text);
  } else {
    fmt::print(stderr, "\r\x1b[K{:.{}}", text, size.ws_col - 1);
  }
}

void clear_progress() {
  if (isatty(STDERR_FILENO) != 0) fmt::print(stderr, "\r\x1b[K");
}

}  // namespace twinstep
