#pragma once

#include "harness/io/json.h"

namespace twinstep {

/// Makes a failing scenario smaller for as long as it `still_fails`: leaves keys and events out and
/// lowers counts, until no single such change keeps the failure. Candidates may be invalid.
Json shrink(Json scenario, const std::function<bool(const Json&)>& still_fails);

}  // namespace twinstep
