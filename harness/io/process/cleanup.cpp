#include "harness/io/process/cleanup.h"

#include <unistd.h>

namespace twinstep {

Cleanup::Cleanup(const std::string& command, std::optional<int> lock) {
  Pipe input = open_pipe();
  // A scheduler sends its signal to every process of a job, in whatever group.
  ChildSpec shell{
      .name = "a shell",
      .arguments = {"sh", "-c",
                    "trap '' HUP INT QUIT TERM; exec >/dev/null 2>&1; read -r _; " + command},
      .descriptors = {{STDIN_FILENO, input.read_end.get()}},
      .on_parent_death = OnParentDeath::outlive_group};
  if (lock) shell.descriptors[STDERR_FILENO + 1] = *lock;
  shell_.emplace(std::move(shell));
  input_ = std::move(input.write_end);
}

Cleanup::~Cleanup() {
  input_ = {};
  if (shell_) shell_->wait();
}

}  // namespace twinstep
