#include "harness/io/process/temporary_folder.h"

#include "harness/io/errors.h"
#include "harness/io/process/shell.h"

#include <unistd.h>

#include <cstdlib>
#include <cstring>

namespace twinstep {
namespace {

// Waits for its input to close, and ignores the signals that a terminal sends to the whole process
// group. The second try is for a dying rank that was still writing.
constexpr const char* kRemover =
    "trap '' HUP INT QUIT TERM; read -r _; rm -rf -- {0} 2>/dev/null || (sleep 1; rm -rf -- {0})";

}  // namespace

TemporaryFolder::TemporaryFolder() {
  std::string name = std::filesystem::temp_directory_path() / "twinstep-XXXXXX";
  if (mkdtemp(name.data()) == nullptr)
    throw RunError("cannot create {}: {}", name, std::strerror(errno));
  path_ = name;
  try {
    Pipe input = open_pipe();
    remover_.emplace(ChildSpec{.name = "a shell",
                               .arguments = {"sh", "-c", fmt::format(kRemover, shell_word(name))},
                               .descriptors = {{STDIN_FILENO, input.read_end.get()}},
                               .on_parent_death = OnParentDeath::keep_running});
    remover_input_ = std::move(input.write_end);
  } catch (const RunError&) {
    rmdir(name.c_str());
    throw;
  }
}

TemporaryFolder::~TemporaryFolder() {
  remover_input_ = {};
  if (remover_) remover_->wait();
}

}  // namespace twinstep
