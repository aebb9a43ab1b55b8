#pragma once

// Results as CI systems read them (docs/guides/ci.md). Names and messages stay text in them.

#include "harness/result/result.h"

namespace twinstep {

/// A test case for each scenario.
std::string junit_xml(const std::vector<ScenarioResult>& results, const std::string& suite);

/// A pull-request comment: failures first, and short enough for GitHub to take it.
std::string markdown_comment(const std::vector<ScenarioResult>& results,
                             const std::string& command);

/// Every timed sample as a repetition, as Google Benchmark's --benchmark_out writes them.
Json google_benchmark_json(const std::vector<ScenarioResult>& results);

}  // namespace twinstep
