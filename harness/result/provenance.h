#pragma once

#include "harness/io/json.h"

namespace twinstep {

/// What made a result: `version`, `commit`, `time`, `libraries` and `machine`.
Json provenance_json();

/// The commit that was built, or "unknown". Defined in a file that the build writes.
const char* built_commit();

/// The machine's memory, or its container's limit if that is lower.
int64_t usable_memory_bytes();

}  // namespace twinstep
