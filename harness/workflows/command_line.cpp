#include "harness/workflows/command_line.h"

#include "harness/io/process/shell.h"

#include <cerrno>

namespace twinstep {

std::string command_line(const std::vector<std::string>& words,
                         const std::vector<std::string>& overrides) {
  const char* launcher = std::getenv("TWINSTEP_COMMAND");  // how the user called ./twinstep
  std::string line = shell_word(launcher != nullptr ? launcher : program_invocation_name);
  for (const std::string& word : words) line += " " + shell_word(word);
  for (const std::string& assignment : overrides) line += " --set " + shell_word(assignment);
  return line;
}

}  // namespace twinstep
