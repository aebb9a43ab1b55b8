#pragma once

// What a user may have meant by a word.

#include <string>
#include <string_view>
#include <vector>

namespace twinstep {

/// In lower case, and PyTorch's name of a precision as ours.
std::string normalized(std::string word);

/// The number of insertions, deletions and replacements between two words.
size_t edit_distance(std::string_view a, std::string_view b);

/// The name that `word` is most likely a slip for, or a part of.
std::string nearest_name(const std::string& word, const std::vector<std::string>& names);

}  // namespace twinstep
