#pragma once

// What the names of several files say against reading them together. Both throw InputError.
// `source` is the folder or the glob that gave the files.

#include "harness/io/files.h"

namespace twinstep {

/// Refuses held-out files beside others, unless a glob names them between braces.
void require_one_split(const Path& source, const std::vector<Path>& files);

/// Refuses files whose names differ only in the endings of their formats and compressions.
void require_each_shard_once(const Path& source, const std::vector<Path>& files);

}  // namespace twinstep
