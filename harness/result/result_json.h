#pragma once

#include "harness/result/result.h"

namespace twinstep {

/// The "twinstep-result/1" document (docs/reference/results.md).
Json result_json(const std::vector<ScenarioResult>& results);

/// That document for a command that stopped before it had any scenario's result.
Json error_json(const std::string& message);

void to_json(Json& json, const Divergence& divergence);
void to_json(Json& json, const DataReport& report);

}  // namespace twinstep
