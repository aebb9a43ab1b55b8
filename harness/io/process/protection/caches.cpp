#include "harness/io/process/protection/caches.h"

#include "harness/io/process/protection/layer.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>

namespace twinstep {
namespace {

Path from_variable(const char* name, const Path& otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

// Empty if it cannot be reached.
Path real_path(const Path& path) {
  std::error_code error;
  const Path real =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  return real.has_filename() ? real : real.parent_path();
}

std::vector<Path> those_without(const std::vector<Path>& users_own,
                                const std::vector<Path>& named) {
  std::vector<Path> folders;
  for (const Path& name : named) {
    const Path folder = real_path(name);
    const auto is_inside = [&](const Path& own) { return is_within(real_path(own), folder); };
    if (!folder.empty() && std::ranges::none_of(users_own, is_inside)) folders.push_back(folder);
  }
  return folders;
}

}  // namespace

// Not all of ~/.cache, where some trainers keep their checkpoints. Nor the cache of `datasets`,
// which may get what a model computed in a test; nor that of PyTorch's extensions, where a killed
// build leaves a lock that the next one waits on for ever.
Caches find_caches() {
  const passwd* account = getpwuid(getuid());
  const Path user = from_variable(
      "LOGNAME", from_variable("USER", account != nullptr ? account->pw_name : "unknown"));
  const Path home = from_variable("HOME", account != nullptr ? account->pw_dir : "/");
  const Path cache = from_variable("XDG_CACHE_HOME", home / ".cache");
  const Path hugging_face = from_variable("HF_HOME", cache / "huggingface");
  const Path temporary = std::filesystem::temp_directory_path();
  const std::vector<Path> users_own{".", home, temporary};
  const std::vector<Path> downloads{from_variable("HF_HUB_CACHE", hugging_face / "hub"),
                                    from_variable("HF_XET_CACHE", hugging_face / "xet"),
                                    from_variable("TORCH_HOME", cache / "torch") / "hub"};
  const std::vector<Path> compilers{
      from_variable("TORCHINDUCTOR_CACHE_DIR", temporary / ("torchinductor_" + user.string())),
      from_variable("TRITON_CACHE_DIR", from_variable("TRITON_HOME", home) / ".triton/cache"),
      from_variable("CUDA_CACHE_PATH", home / ".nv/ComputeCache")};
  return {.downloads = those_without(users_own, downloads),
          .compilers = those_without(users_own, compilers)};
}

}  // namespace twinstep
