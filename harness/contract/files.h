#pragma once

#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

namespace twinstep {

using Path = std::filesystem::path;

/// Opens a user's file, or throws an InputError that says why not.
std::ifstream open_input(const Path& path);

/// Opens a UTF-8 text file and steps over its byte-order mark. Names UTF-16 and gzip as such.
std::ifstream open_text(const Path& path);
std::string read_text(const Path& path);

/// Writes the parts, one after another, so that `path` holds either all of them or what it held
/// before, even across a power cut. Throws RunError.
void write_atomically(const Path& path, const std::vector<std::string_view>& parts);

/// Makes the creations, renames and removals in a folder durable.
void sync_folder(const Path& folder);

}  // namespace twinstep
