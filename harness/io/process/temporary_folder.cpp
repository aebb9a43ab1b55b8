#include "harness/io/process/temporary_folder.h"

#include "harness/io/errors.h"
#include "harness/io/process/shell.h"

#include <unistd.h>

#include <cstdlib>
#include <cstring>

namespace twinstep {
namespace {

// It outlives a signal to the whole process group, and tries again if a dying rank still wrote.
constexpr const char* kRemover =
    "trap '' HUP INT QUIT TERM; read -r _; rm -rf -- {0} 2>/dev/null || (sleep 1; rm -rf -- {0})";

}  // namespace

TemporaryFolder::TemporaryFolder() {
  std::string name = std::filesystem::temp_directory_path() / "twinstep-XXXXXX";
  if (mkdtemp(name.data()) == nullptr)
    throw RunError("cannot create {}: {}", name, std::strerror(errno));
  path_ = name;
  // NOLINTNEXTLINE(bugprone-command-processor): a process that is killed cannot clean up itself
  remover_ = popen(fmt::format(kRemover, shell_word(name)).c_str(), "we");
  if (remover_ != nullptr) return;
  const int error = errno;
  rmdir(name.c_str());
  throw RunError("cannot start a shell: {}", std::strerror(error));
}

TemporaryFolder::~TemporaryFolder() { pclose(remover_); }

}  // namespace twinstep
