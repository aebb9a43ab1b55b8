#pragma once

#include "harness/io/files.h"
#include "harness/io/settings.h"

namespace twinstep {

/// Reads a TOML file, then applies each KEY=VALUE of `overrides`. VALUE is TOML, or a bare string.
/// `amend` sees the file's own table first, and may add to it.
Settings read_toml(const Path& path, const std::vector<std::string>& overrides,
                   const std::function<void(Json&)>& amend = {});

/// Applies one KEY=VALUE to a table, and returns the dotted key.
std::string apply_override(Json& root, const std::string& assignment);

/// The text of a TOML file that holds this table.
std::string to_toml(const Json& table);

}  // namespace twinstep
