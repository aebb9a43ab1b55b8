#include "harness/io/process/shell.h"

#include "harness/io/errors.h"

#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace twinstep {

std::string shell_word(const std::string& word) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("_-+=.,/:@%").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, plain)) return word;
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? std::string(R"('\'')") : std::string(1, c);
  return quoted + "'";
}

std::string shell_words(const std::vector<std::string>& words) {
  std::string line;
  for (const std::string& word : words) line += (line.empty() ? "" : " ") + shell_word(word);
  return line;
}

ShellEnding run_shell(const std::string& command) {
  // NOLINTNEXTLINE(bugprone-command-processor): running a shell is the job
  FILE* pipe = popen(("exec </dev/null; " + command).c_str(), "re");
  if (pipe == nullptr) throw RunError("cannot start a shell: {}", std::strerror(errno));
  ShellEnding ending;
  std::array<char, 4096> block;
  while (std::fgets(block.data(), block.size(), pipe) != nullptr) ending.output += block.data();
  if (ending.output.ends_with('\n')) ending.output.pop_back();
  const int status = pclose(pipe);
  ending.exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  return ending;
}

}  // namespace twinstep
