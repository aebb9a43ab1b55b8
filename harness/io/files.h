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

inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

/// A whole UTF-8 text file of at most 1 GiB, without its byte-order mark.
std::string read_text(const Path& path);

/// Writes the parts, one after another, so that `path` holds either all of them or what it held
/// before, even across a power cut. Throws RunError.
void write_atomically(const Path& path, const std::vector<std::string_view>& parts);

/// Whether the whole name matches a pattern with *, ? and [...].
bool glob_matches(const std::string& glob, const std::string& name);

/// Makes the creations, renames and removals in a folder durable.
void sync_folder(const Path& folder);

}  // namespace twinstep
