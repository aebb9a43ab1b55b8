#pragma once

#include "harness/io/files.h"

namespace twinstep {

/// Whether the path has *, ?, [ or {, and no file has that very name.
bool is_glob(const Path& path);

/// The files that a user means by a file, a glob, a folder of shards, or a folder that `datasets`
/// saved. Shards come in the order of their names, with 2 before 10. Throws InputError.
std::vector<Path> shards_of(const Path& path);

}  // namespace twinstep
