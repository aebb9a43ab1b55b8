#pragma once

#include "harness/io/json.h"

namespace twinstep {

/// The keys of scenario number `index` of a sweep: valid, small, and leaning to the edges.
/// The same seed and index give the same scenario everywhere.
Json random_scenario(int64_t seed, int64_t index);

}  // namespace twinstep
