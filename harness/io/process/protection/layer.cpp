#include "harness/io/process/protection/layer.h"

#include "harness/io/process/temporary_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <filesystem>

namespace twinstep {
namespace {

// A placeholder has these permissions, which nobody gives a file, and its original's number as the
// time of its last change. So it says what it stands for wherever it is moved.
constexpr mode_t kPlaceholderMode = S_ISVTX | S_IRWXU | S_IXGRP;

// The journal has a record for each number: one of these, the original's path, and a zero byte.
constexpr char kCopyRecord = 'c';
constexpr char kPlaceholderRecord = 'p';

void succeed(int result) {
  if (result != 0) throw std::system_error(errno, std::generic_category());
}

void set_times(const std::string& path, timespec accessed, timespec modified) {
  succeed(utimensat(AT_FDCWD, path.c_str(), std::array{accessed, modified}.data(), 0));
}

}  // namespace

std::string joined(const std::string& folder, const std::string& name) {
  return folder == "/" ? folder + name : folder + "/" + name;
}

bool is_within(const std::string& path, const std::string& folder) {
  return path.starts_with(folder) &&
         (path.size() == folder.size() || path[folder.size()] == '/' || folder == "/");
}

Layer::Layer(std::string on_disk, std::string in_memory)
    : on_disk_(std::move(on_disk)), in_memory_(std::move(in_memory)) {
  const std::string journal = joined(on_disk_, "journal");
  std::ifstream earlier(journal);
  for (std::string line; std::getline(earlier, line, '\0');) remember(line.at(0), line.substr(1));
  journal_.open(journal, std::ios::app);
  // So that their listings, which a script may take for its data, are without our own folders.
  for (const Path own : {on_disk_, in_memory_}) copy(own.parent_path());
}

Layer::Entry Layer::find(const Node& folder, const std::string& name) const {
  struct stat status{};
  const std::string own = joined(storage_of(folder), name);
  const std::string real = joined(folder, name);
  if (holds(own)) {
    if (lstat(own.c_str(), &status) == 0) {
      const auto number = static_cast<size_t>(status.st_mtime);
      const bool is_placeholder =
          (status.st_mode & ALLPERMS) == kPlaceholderMode && number < originals_.size();
      const Node node = is_placeholder ? originals_[number] : node_at(own);
      return {.node = node, .type = status.st_mode & S_IFMT, .changed = node != real};
    }
    if (errno != ENOENT || holds(folder) || taken_.contains(real))
      return {.error = errno, .changed = true};
  }
  if (lstat(real.c_str(), &status) != 0) return {.error = errno};
  return {.node = real, .type = status.st_mode & S_IFMT};
}

bool Layer::holds(const std::string& path) const {
  return is_within(path, on_disk_) || is_within(path, in_memory_);
}

std::string Layer::storage_of(const Node& node) const {
  const auto found = copies_.find(node);
  return found == copies_.end() ? node : copy_path(found->second);
}

Node Layer::node_at(const std::string& storage) const {
  const std::string name = storage.substr(storage.rfind('/') + 1);
  size_t number = originals_.size();
  std::from_chars(name.data(), name.data() + name.size(), number);
  return number < originals_.size() && storage == copy_path(number) ? originals_[number] : storage;
}

std::string Layer::path_of(const Node& node) const {
  if (!holds(node)) return node;
  const size_t slash = node.rfind('/');
  return joined(path_of(node_at(node.substr(0, slash))), node.substr(slash + 1));
}

std::string Layer::copy(const Node& node, bool with_bytes) {
  if (holds(node) || copies_.contains(node)) return storage_of(node);
  struct stat status{};
  succeed(lstat(node.c_str(), &status));
  const std::string partial =
      joined(is_within(node, "/dev/shm") ? in_memory_ : on_disk_, "partial");
  std::filesystem::remove(partial);
  if (S_ISDIR(status.st_mode)) {
    succeed(mkdir(partial.c_str(), status.st_mode | S_IRWXU));
  } else if (with_bytes) {
    std::filesystem::copy_file(node, partial);
  } else {
    succeed(mknod(partial.c_str(), status.st_mode, 0));
  }
  set_times(partial, status.st_atim, status.st_mtim);
  record(kCopyRecord, node);
  succeed(rename(partial.c_str(), storage_of(node).c_str()));
  return storage_of(node);
}

std::string Layer::take_entry(const Node& folder, const std::string& name) {
  std::string path = joined(copy(folder), name);
  const Node real = joined(folder, name);
  if (holds(folder) || taken_.contains(real)) return path;
  if (struct stat own{}; lstat(path.c_str(), &own) != 0) add_placeholder(real, path);
  return path;
}

std::string Layer::listing_of(const Node& folder) {
  if (copies_.contains(folder)) {
    for (const Path& entry : std::filesystem::directory_iterator(folder)) {
      if (!belongs_to_temporary_folder(entry)) take_entry(folder, entry.filename());
    }
  }
  return storage_of(folder);
}

std::string Layer::shortcut_to(const std::string& storage) {
  for (int number = 0;; ++number) {
    std::string link = joined(in_memory_, "s" + std::to_string(number));
    if (!std::filesystem::is_symlink(link)) std::filesystem::create_symlink(storage, link);
    if (std::filesystem::read_symlink(link) == storage) return link;
  }
}

std::string Layer::copy_path(size_t number) const {
  return joined(is_within(originals_[number], "/dev/shm") ? in_memory_ : on_disk_,
                std::to_string(number));
}

void Layer::record(char kind, const Node& original) {
  journal_ << kind << original << '\0' << std::flush;
  if (!journal_) throw std::system_error(ENOSPC, std::generic_category());
  remember(kind, original);
}

void Layer::remember(char kind, const Node& original) {
  if (kind == kCopyRecord) {
    copies_[original] = originals_.size();
  } else {
    taken_.insert(original);
  }
  originals_.push_back(original);
}

void Layer::add_placeholder(const Node& original, const std::string& path) {
  struct stat status{};
  if (lstat(original.c_str(), &status) != 0) return;
  if (S_ISLNK(status.st_mode)) {
    std::filesystem::copy_symlink(original, path);
  } else {
    // Of the original's type, which a listing shows. Only root could make a device.
    const bool is_device = S_ISCHR(status.st_mode) || S_ISBLK(status.st_mode);
    const mode_t mode = (is_device ? S_IFIFO : status.st_mode & S_IFMT) | kPlaceholderMode;
    succeed(S_ISDIR(mode) ? mkdir(path.c_str(), mode) : mknod(path.c_str(), mode, 0));
    succeed(chmod(path.c_str(), kPlaceholderMode));  // a folder inherits set-group-ID, and ACLs
    const timespec number{.tv_sec = static_cast<time_t>(originals_.size())};
    set_times(path, number, number);
  }
  record(kPlaceholderRecord, original);
}

}  // namespace twinstep
