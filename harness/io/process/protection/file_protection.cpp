#include "harness/io/process/protection/file_protection.h"

#include "harness/io/process/protection/caches.h"
#include "harness/io/process/shell.h"

#include <unistd.h>

#include <set>

namespace twinstep {

FileProtection::FileProtection(const std::vector<Path>& writable) {
  namespace fs = std::filesystem;
  if (access("/dev/shm", W_OK) == 0) in_memory_.emplace("/dev/shm");
  spec_.layer_on_disk = fs::canonical(on_disk_.path());
  spec_.layer_in_memory = fs::canonical(in_memory_ ? in_memory_->path() : on_disk_.path());
  for (const Path& folder : writable) spec_.writable.push_back(fs::canonical(folder));
  open_caches();
}

// The kernel can only be told of a folder that exists. So those for downloads, which would be
// repeated in every run, are made if they are missing, and removed again if they stay empty.
void FileProtection::open_caches() {
  namespace fs = std::filesystem;
  const Caches caches = find_caches();
  std::error_code error;
  std::set<std::string, std::greater<>> missing;  // a folder comes before the one that holds it
  for (const Path& cache : caches.downloads) {
    for (Path folder = cache; !fs::exists(folder, error) && !error; folder = folder.parent_path())
      missing.insert(folder);
  }
  if (!missing.empty())
    unused_caches_.emplace("rmdir -- " + shell_words({missing.begin(), missing.end()}));
  for (const Path& cache : caches.downloads) fs::create_directories(cache, error);
  for (const std::vector<Path>& kind : {caches.downloads, caches.compilers})
    spec_.writable.insert(spec_.writable.end(), kind.begin(), kind.end());
}

std::vector<int> FileProtection::holds() const {
  std::vector<int> descriptors{on_disk_.hold()};
  if (in_memory_) descriptors.push_back(in_memory_->hold());
  if (unused_caches_) descriptors.push_back(unused_caches_->hold());
  return descriptors;
}

}  // namespace twinstep
