#pragma once

#include <string>
#include <vector>

namespace twinstep {

/// The command line that runs this program with these words, and with --set for each override,
/// quoted for a shell. Results carry it, so that the user can repeat them.
std::string command_line(const std::vector<std::string>& words,
                         const std::vector<std::string>& overrides = {});

}  // namespace twinstep
