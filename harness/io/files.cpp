#include "harness/io/files.h"

#include "harness/io/errors.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <set>
#include <sstream>

namespace twinstep {
namespace {

namespace fs = std::filesystem;

constexpr uintmax_t kMaxTextBytes = uintmax_t{1} << 30;

/// Returns errno, or 0.
int write_parts(const Path& path, const std::vector<std::string_view>& parts, bool durable) {
  std::FILE* file = std::fopen(path.c_str(), "wbe");
  if (file == nullptr) return errno;
  bool written = true;
  for (const std::string_view part : parts) {
    written = written && std::fwrite(part.data(), 1, part.size(), file) == part.size();
  }
  written = written && std::fflush(file) == 0 && (!durable || fsync(fileno(file)) == 0);
  const int error = written ? 0 : errno;
  return std::fclose(file) != 0 && written ? errno : error;
}

struct Opened {
  std::mutex mutex;
  std::set<Path> files;  // without links
};

Opened& opened() {
  static Opened all;
  return all;
}

}  // namespace

std::ifstream open_input(const Path& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) {
    throw InputError("{}: this is a folder; name a file", path.string());
  }
  if (fs::is_other(path, ignored)) {
    throw InputError("{}: this is a pipe or a device; save its contents to a file", path.string());
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    throw InputError("{}: cannot open it ({}); check the path", path.string(),
                     std::strerror(errno));
  }
  const std::scoped_lock lock(opened().mutex);
  opened().files.insert(fs::canonical(path, ignored));
  return file;
}

bool was_input(const Path& path) {
  std::error_code missing;
  const Path file = fs::canonical(path, missing);
  const std::scoped_lock lock(opened().mutex);
  return !missing && opened().files.contains(file);
}

std::string read_text(const Path& path) {
  std::ifstream file = open_input(path);
  if (std::error_code error; fs::file_size(path, error) > kMaxTextBytes && !error) {
    throw InputError("{}: is larger than 1 GiB; check that it is the right file", path.string());
  }
  std::ostringstream stream;
  stream << file.rdbuf();
  std::string text = std::move(stream).str();
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  try {
    std::ignore = nlohmann::json(text).dump();  // which checks its encoding
  } catch (const nlohmann::json::type_error&) {
    throw InputError("{}: this is not UTF-8 text; unpack it, or save it as UTF-8", path.string());
  }
  return text;
}

void write_atomically(const Path& path, const std::vector<std::string_view>& parts) {
  std::error_code ignored;
  int error = 0;
  if (fs::is_other(path, ignored) || fs::is_symlink(path, ignored)) {
    error = write_parts(path, parts, /*durable=*/false);  // as /dev/stdout: not ours to replace
  } else {
    const Path partial = fmt::format("{}.{}.partial", path.string(), getpid());
    error = write_parts(partial, parts, /*durable=*/true);
    if (error == 0 && std::rename(partial.c_str(), path.c_str()) != 0) error = errno;
    fs::remove(partial, ignored);
    if (error == 0) sync_folder(fs::absolute(path).parent_path());
  }
  if (error != 0) throw RunError("{}: cannot write it ({})", path.string(), std::strerror(error));
}

bool glob_matches(const std::string& glob, const std::string& name) {
  return fnmatch(glob.c_str(), name.c_str(), 0) == 0;
}

void sync_folder(const Path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);  // some file systems refuse this for folders; there is no other way to ask
  close(descriptor);
}

}  // namespace twinstep
