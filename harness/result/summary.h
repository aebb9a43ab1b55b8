#pragma once

#include "harness/result/result.h"

namespace twinstep {

/// In one line: what was compared, against which oracle, and how large an error could have slipped
/// by. Of several results it says what holds for all. Empty if none of them was judged.
std::string format_summary(const std::vector<ScenarioResult>& results);

}  // namespace twinstep
