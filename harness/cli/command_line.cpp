#include "harness/cli/commands.h"

#include <algorithm>
#include <cerrno>

namespace twinstep {
namespace {

std::string shell_word(const std::string& word) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("_-+=.,/:@").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, plain)) return word;
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? std::string(R"('\'')") : std::string(1, c);
  return quoted + "'";
}

}  // namespace

std::string command_line(const std::vector<std::string>& words,
                         const std::vector<std::string>& overrides) {
  const char* launcher = std::getenv("TWINSTEP_COMMAND");  // how the user called ./twinstep
  std::string line = shell_word(launcher != nullptr ? launcher : program_invocation_name);
  for (const std::string& word : words) line += " " + shell_word(word);
  for (const std::string& assignment : overrides) line += " --set " + shell_word(assignment);
  return line;
}

}  // namespace twinstep
