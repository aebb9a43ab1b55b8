#pragma once

// Verdicts in words, as the terminal, JUnit and Markdown share them.

#include "harness/result/result.h"
#include "harness/result/terminal.h"

namespace twinstep {

inline constexpr size_t kNameColumn = 0;
inline constexpr size_t kSetupColumn = 2;

/// A heading, and a row for each result.
Table verdict_table(const std::vector<ScenarioResult>& results);

/// Where, by how much and why, in indented lines.
std::string format_divergence(const Divergence& divergence);
/// Why it did not pass, in one line.
std::string format_cause(const ScenarioResult& result);
/// All there is to say beside its row, in indented lines. It may be nothing.
std::string format_details(const ScenarioResult& result);
/// "3 passed, 1 failed".
std::string format_tally(const std::vector<ScenarioResult>& results);

/// The table, then the details, then the tally.
std::string format_results(const std::vector<ScenarioResult>& results);

}  // namespace twinstep
