#include "harness/io/process/shell.h"

#include "harness/io/process/child_process.h"
#include "harness/io/process/descriptor.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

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
  Pipe output = open_pipe();
  ChildProcess shell({.name = "a shell",
                      .arguments = {"sh", "-c", "exec </dev/null; " + command},
                      .descriptors = {{STDOUT_FILENO, output.write_end.get()}},
                      .on_parent_death = OnParentDeath::keep_running});
  output.write_end = {};
  ShellEnding ending;
  std::array<char, 4096> block;
  while (const ssize_t bytes = read(output.read_end.get(), block.data(), block.size())) {
    if (bytes < 0 && errno != EINTR) break;
    if (bytes > 0) ending.output.append(block.data(), bytes);
  }
  if (ending.output.ends_with('\n')) ending.output.pop_back();
  ending.exit_code = shell.wait().code;
  return ending;
}

}  // namespace twinstep
