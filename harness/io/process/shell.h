#pragma once

#include <string>
#include <vector>

namespace twinstep {

/// The word in quotes, if a shell needs them.
std::string shell_word(const std::string& word);
/// The words, each quoted if need be, with spaces between.
std::string shell_words(const std::vector<std::string>& words);

struct ShellEnding {
  int exit_code = 0;   // 128 + the signal, if one ended it
  std::string output;  // its stdout, without the last line break
};

/// Runs a command to its end. It reads nothing, and shares this process's stderr.
ShellEnding run_shell(const std::string& command);

}  // namespace twinstep
