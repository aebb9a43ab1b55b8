#include "harness/result/ci_formats.h"
#include "harness/result/summary.h"
#include "harness/result/verdict_text.h"

#include <fmt/format.h>

#include <algorithm>

namespace twinstep {
namespace {

// GitHub takes comments of up to 65,536 characters.
constexpr size_t kTableBytes = 8'000;
constexpr size_t kCommentBytes = 50'000;
constexpr size_t kCellBytes = 300;
constexpr size_t kBlockBytes = 3'000;

std::string shortened(const std::string& text, size_t bytes) {
  return printable(text.size() <= bytes ? text : text.substr(0, bytes) + "...");
}

// A run of backticks longer than any in the text, so that nothing in the text is markup.
std::string fence_for(const std::string& text, size_t shortest) {
  std::string fence(shortest, '`');
  while (text.find(fence) != std::string::npos) fence += '`';
  return fence;
}

std::string code_block(const std::string& text) {
  std::string shown = shortened(text, kBlockBytes);
  if (!shown.ends_with('\n')) shown += '\n';
  return fmt::format("\n{0}text\n{1}{0}\n", fence_for(shown, 3), shown);
}

std::string code_cell(const std::string& text) {
  std::string cell;
  for (const char c : shortened(text, kCellBytes)) {
    cell += c == '|' ? "\\|" : std::string(1, c == '\n' ? ' ' : c);
  }
  return cell.empty() ? cell : fmt::format("{0} {1} {0}", fence_for(cell, 1), cell);
}

// Names and setups come from users; the other columns are ours.
std::string table_of(const std::vector<ScenarioResult>& results, const std::vector<size_t>& order) {
  Table rows = verdict_table(results);
  const auto line = [](const std::vector<std::string>& cells) {
    std::string text = "|";
    for (const std::string& cell : cells) text += " " + cell + " |";
    return text + "\n";
  };
  std::string text = line(rows[0]) + line(std::vector<std::string>(rows[0].size(), "---"));
  size_t shown = 0;
  for (; shown < order.size() && text.size() < kTableBytes; ++shown) {
    std::vector<std::string>& row = rows[order[shown] + 1];
    for (const size_t column : {kNameColumn, kSetupColumn}) row[column] = code_cell(row[column]);
    text += line(row);
  }
  return shown == order.size() ? text
                               : text + fmt::format("\nAnd {} more.\n", order.size() - shown);
}

}  // namespace

std::string markdown_comment(const std::vector<ScenarioResult>& results,
                             const std::string& command) {
  std::vector<size_t> order;
  for (const bool failing : {true, false}) {
    for (size_t i = 0; i < results.size(); ++i) {
      if ((results[i].exit_code != ExitCode::ok) == failing) order.push_back(i);
    }
  }
  const std::string summary = format_summary(results);
  std::string text = fmt::format(
      "### {} Twinstep: {}{}\n\n{}", exit_code_of(results) == ExitCode::ok ? "✓" : "✕",
      format_tally(results), summary.empty() ? "" : "; " + summary, table_of(results, order));
  for (const size_t i : order) {
    const std::string details = format_details(results[i]);
    if (details.empty()) continue;
    if (text.size() > kCommentBytes) {
      text += "\nThe other details are in the JSON result.\n";
      break;
    }
    text += code_block(fmt::format("{} ({})\n{}", results[i].name, results[i].verdict(), details));
  }
  return text + "\nTo repeat it:\n" + code_block(command);
}

}  // namespace twinstep
