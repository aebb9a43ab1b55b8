#pragma once

#include "harness/contract/files.h"
#include "harness/scenario/settings.h"

namespace twinstep {

/// Reads a TOML file, then applies each KEY=VALUE of `overrides`. VALUE is TOML, or a bare string.
/// `amend` sees the file's own table first, and may add to it.
Settings read_toml(const Path& path, const std::vector<std::string>& overrides,
                   const std::function<void(Json&)>& amend = {});

}  // namespace twinstep
