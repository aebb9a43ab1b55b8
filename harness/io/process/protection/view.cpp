#include "harness/io/process/protection/view.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

namespace twinstep {
namespace {

constexpr int kMostLinks = 40;  // as the kernel follows

// Adds a path's names to those that are left to walk, of which the last comes first.
void push_names(const std::string& path, std::vector<std::string>& names) {
  for (size_t end = path.size(); end > 0;) {
    const size_t begin = path.rfind('/', end - 1) + 1;
    if (begin < end) names.push_back(path.substr(begin, end - begin));
    end = begin == 0 ? 0 : begin - 1;
  }
}

// A link of /proc may lead to a pipe, or to a file that is deleted. Its text is then no path.
bool leads_to(const std::string& link, const std::string& target) {
  struct stat followed{};
  struct stat named{};
  return stat(link.c_str(), &followed) == 0 && lstat(target.c_str(), &named) == 0 &&
         followed.st_dev == named.st_dev && followed.st_ino == named.st_ino;
}

void require_permission_to_write(const std::string& path) {
  if (access(path.c_str(), W_OK) != 0) throw std::system_error(errno, std::generic_category());
}

}  // namespace

View::View(const ProtectionSpec& spec) : layer_(spec.layer_on_disk, spec.layer_in_memory) {
  std::vector<std::string> paths = spec.writable;
  paths.insert(paths.end(), {spec.layer_on_disk, spec.layer_in_memory, "/dev", "/proc", "/sys"});
  std::error_code error;
  // The command's output, which a shell may open again as /dev/stderr.
  if (std::filesystem::is_regular_file("/dev/stderr", error))
    paths.push_back(std::filesystem::canonical("/dev/stderr", error));
  for (const std::string& path : paths) {
    Descriptor descriptor(open(path.c_str(), O_PATH | O_CLOEXEC));
    if (descriptor.get() >= 0) writable_.push_back({path, std::move(descriptor)});
  }
}

bool View::protects(const Node& node) const {
  return std::ranges::none_of(writable_, [&](const Writable& place) {
    if (!is_within(node, place.path) || (place.path == "/dev" && is_within(node, "/dev/shm")))
      return false;
    struct stat status{};  // another check may have removed a cache that was empty
    return fstat(place.descriptor.get(), &status) == 0 && status.st_nlink > 0;
  });
}

Node View::parent_of(const Node& node) const {
  return layer_.node_at(node.substr(0, std::max<size_t>(node.rfind('/'), 1)));
}

View::Lookup View::look_up(pid_t thread, const std::string& start, const std::string& path,
                           bool follows) const {
  const auto folder_entry = [](Node node) {
    return Layer::Entry{.node = std::move(node), .type = S_IFDIR};
  };
  const bool is_absolute = path.starts_with('/');
  Lookup found{.thread = thread,
               .entry = folder_entry(is_absolute ? "/" : layer_.node_at(start)),
               .diverted = !is_absolute && layer_.holds(start),
               .ends_in_slash = path.ends_with('/'),
               .climbs = path == ".."};
  std::vector<Node> above;  // the folders that it came through, which may have been moved
  std::vector<std::string> names;
  push_names(path, names);
  for (int links = 0; !names.empty();) {
    if (found.entry.type != S_IFDIR) {
      found.entry = {.error = found.entry.type == 0 ? found.entry.error : ENOTDIR};
      found.has_folder = false;
      break;
    }
    found.folder = found.entry.node;
    found.name = std::move(names.back());
    names.pop_back();
    if (found.name == "." || found.name == "..") {
      if (found.name == "..") {
        found.entry = folder_entry(above.empty() ? parent_of(found.folder) : above.back());
        if (!above.empty()) above.pop_back();
      }
      found.name.clear();
      continue;
    }
    const bool goes_on = follows || !names.empty();
    if (goes_on && found.folder == "/proc" && (found.name == "self" || found.name == "thread-self"))
      found.name = std::to_string(thread);
    found.entry = layer_.find(found.folder, found.name);
    found.diverted |= found.entry.changed || layer_.holds(found.entry.node);
    if (found.entry.type != S_IFLNK || !goes_on) {
      above.push_back(found.folder);
      continue;
    }
    std::error_code error;
    const std::string target = std::filesystem::read_symlink(found.entry.node, error);
    if (is_within(found.entry.node, "/proc") && !leads_to(found.entry.node, target)) continue;
    if (error || ++links > kMostLinks) {
      found.entry = {.error = error ? error.value() : ELOOP};
      found.has_folder = false;
      break;
    }
    push_names(target, names);
    if (target.starts_with('/')) above.clear();
    found.entry = folder_entry(target.starts_with('/') ? "/" : found.folder);
    found.name.clear();
  }
  return found;
}

Redirection View::redirect(const Lookup& found, Use use, int open_flags) {
  Redirection redirection;
  switch (use) {
    case Use::read:
      redirection = to_read(found, layer_.storage_of(found.entry.node));
      break;
    case Use::enter:
      redirection = to_read(found, found.entry.node);
      break;
    case Use::open:
      redirection = to_open(found, open_flags);
      break;
    case Use::change:
      redirection = to_change(found);
      break;
    default:
      redirection = to_entry(found, use);
  }
  if (redirection.path && found.ends_in_slash) *redirection.path += '/';
  return redirection;
}

Redirection View::to_read(const Lookup& found, std::string storage) const {
  if (found.entry.type == 0)
    return found.diverted ? Redirection{.error = found.entry.error} : Redirection{};
  if (!found.diverted && storage == found.entry.node) return {};
  return {.path = std::move(storage)};
}

Redirection View::to_open(const Lookup& found, int flags) {
  const Layer::Entry& entry = found.entry;
  if ((flags & O_PATH) != 0) return to_read(found, layer_.storage_of(entry.node));
  const bool creates = (flags & O_CREAT) != 0;
  if (creates && (entry.type == 0 || (flags & O_EXCL) != 0)) return to_entry(found, Use::create);
  const bool writes = (flags & O_ACCMODE) != O_RDONLY || (flags & O_TRUNC) != 0;
  if (!writes && entry.type == S_IFDIR) return to_list(found);
  if (!writes && !creates) return to_read(found, layer_.storage_of(entry.node));
  if (entry.type == 0) return {.error = entry.error};
  const bool has_contents =
      entry.type == S_IFREG || (entry.type == S_IFDIR && (flags & O_TMPFILE) == O_TMPFILE);
  if (!writes || !has_contents || !protects(entry.node))
    return to_read(found, layer_.storage_of(entry.node));
  require_permission_to_write(layer_.storage_of(entry.node));
  return {.path = layer_.copy(entry.node, (flags & O_TRUNC) == 0)};
}

// rm and find climb back out of a deep tree by "..", and stop unless that has the inode that they
// came from. So a thread that went down through the original is led back to it.
Redirection View::to_list(const Lookup& found) {
  const Node& folder = found.entry.node;
  const std::pair visit{found.thread, folder};
  if (found.climbs && seen_as_originals_.contains(visit)) return to_read(found, folder);
  const std::string storage = layer_.listing_of(folder);
  if (layer_.holds(storage)) {
    seen_as_originals_.erase(visit);
  } else {
    seen_as_originals_.insert(visit);
  }
  return to_read(found, storage);
}

Redirection View::to_change(const Lookup& found) {
  const Layer::Entry& entry = found.entry;
  if (entry.type == 0) return {.error = entry.error};
  if (!protects(entry.node)) return {.path = entry.node, .stands = !layer_.holds(entry.node)};
  // The owner and the times of a link or a device are not worth a copy.
  if (entry.type != S_IFREG && entry.type != S_IFDIR) return {.error = 0};
  layer_.copy(entry.node);
  // A folder is filled first, since it may be about to become read-only.
  return {.path = entry.type == S_IFDIR ? layer_.listing_of(entry.node)
                                        : layer_.storage_of(entry.node)};
}

Redirection View::to_entry(const Lookup& found, Use use) {
  const Layer::Entry& entry = found.entry;
  if (entry.type == 0 && (!found.has_folder || entry.error != ENOENT))
    return {.error = entry.error};
  if (use == Use::create && entry.type != 0) return {.error = EEXIST};
  if (found.name.empty()) return {.error = EINVAL};
  if (!protects(found.folder) && !layer_.holds(found.folder))
    return {.path = joined(found.folder, found.name), .stands = true};
  require_permission_to_write(layer_.storage_of(found.folder));
  // The kernel sees only the placeholder, which is always empty.
  if (use == Use::replace && entry.type == S_IFDIR &&
      !std::filesystem::is_empty(layer_.listing_of(entry.node)))
    return {.error = ENOTEMPTY};
  return {.path = layer_.take_entry(found.folder, found.name)};
}

}  // namespace twinstep
