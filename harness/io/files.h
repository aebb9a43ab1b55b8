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
/// Whether this process has opened it so.
bool was_input(const Path& path);

/// Where the text begins in a file that starts with these bytes: after a byte-order mark. Throws an
/// InputError that names what the file is, if it is not UTF-8 text.
size_t start_of_text(std::string_view start, const Path& path);

/// A whole UTF-8 text file of at most 1 GiB.
std::string read_text(const Path& path);

/// Writes the parts, one after another, so that `path` holds either all of them or what it held
/// before, even across a power cut. Throws RunError.
void write_atomically(const Path& path, const std::vector<std::string_view>& parts);

/// Whether the whole name matches a pattern with *, ? and [...].
bool glob_matches(const std::string& glob, const std::string& name);

/// Makes the creations, renames and removals in a folder durable.
void sync_folder(const Path& folder);

}  // namespace twinstep
