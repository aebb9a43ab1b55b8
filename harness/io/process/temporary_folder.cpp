#include "harness/io/process/temporary_folder.h"

#include "harness/io/errors.h"
#include "harness/io/process/shell.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>

namespace twinstep {
namespace {

// Beside each folder is a file that is locked while the folder is in use. It has this text, so that
// no folder of the user's is taken for ours.
constexpr std::string_view kLockSuffix = ".lock";
constexpr std::string_view kLockText = "twinstep removes the folder of this name\n";

// The second try is for a read-only folder, and for a dying rank that was still writing.
std::string removal_of(const Path& folder) {
  return fmt::format("rm -rf -- {0} {0}{1} || (chmod -R u+rwX -- {0}; sleep 1; rm -rf -- {0})",
                     shell_word(folder), kLockSuffix);
}

bool has_name_of_lock(const Path& path) {
  return glob_matches(fmt::format("twinstep-??????{}", kLockSuffix), path.filename());
}

void remove_if_abandoned(const Path& lock_file) {
  const Descriptor lock(open(lock_file.c_str(), O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  struct stat status{};
  std::string text(kLockText.size(), '\0');
  if (fstat(lock.get(), &status) != 0 || status.st_uid != geteuid() || !S_ISREG(status.st_mode) ||
      read(lock.get(), text.data(), text.size()) < 0 || text != kLockText ||
      flock(lock.get(), LOCK_EX | LOCK_NB) != 0)
    return;
  const Cleanup at_once(removal_of(Path(lock_file).replace_extension()), lock.get());
}

// Once for each parent, since that may be large.
void remove_abandoned_in(const Path& parent) {
  static std::mutex mutex;
  static std::set<Path> done;
  const std::scoped_lock alone(mutex);
  if (!done.insert(parent).second) return;
  std::error_code error;
  for (const Path& file : std::filesystem::directory_iterator(parent, error)) {
    if (has_name_of_lock(file)) remove_if_abandoned(file);
  }
}

}  // namespace

bool belongs_to_temporary_folder(const Path& path) {
  const Path lock = Path(path) += kLockSuffix;
  return has_name_of_lock(path) || (has_name_of_lock(lock) && access(lock.c_str(), F_OK) == 0);
}

TemporaryFolder::TemporaryFolder() : TemporaryFolder(std::filesystem::temp_directory_path()) {}

TemporaryFolder::TemporaryFolder(const Path& parent) {
  remove_abandoned_in(parent);
  std::string name = std::filesystem::absolute(parent) / "twinstep-XXXXXX";
  name += kLockSuffix;
  const Descriptor lock(mkostemps(name.data(), kLockSuffix.size(), O_CLOEXEC));
  path_ = Path(name).replace_extension();
  // Where locks do not work the file stays empty, and the folder is never taken for abandoned.
  const bool made = lock.get() >= 0 &&
                    (flock(lock.get(), LOCK_EX) != 0 ||
                     write(lock.get(), kLockText.data(), kLockText.size()) > 0) &&
                    mkdir(path_.c_str(), S_IRWXU) == 0;
  if (!made) {
    const std::string reason = std::strerror(errno);
    if (lock.get() >= 0) unlink(name.c_str());
    throw RunError("cannot make a temporary folder in {}: {}", parent.string(), reason);
  }
  removal_.emplace(removal_of(path_), lock.get());
}

}  // namespace twinstep
