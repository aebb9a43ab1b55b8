#include "harness/contract/files.h"

#include "harness/contract/errors.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <sstream>

namespace twinstep {
namespace {

namespace fs = std::filesystem;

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
  return file;
}

std::ifstream open_text(const Path& path) {
  std::ifstream file = open_input(path);
  std::array<char, 3> bytes{};
  file.read(bytes.data(), bytes.size());
  const std::string_view start(bytes.data(), file.gcount());
  if (start.starts_with("\x1F\x8B")) {
    throw InputError("{}: this is a gzip file; unpack it first", path.string());
  }
  if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF") ||
      start.find('\0') != std::string_view::npos) {
    throw InputError("{}: this is UTF-16 or binary; save it as UTF-8 text", path.string());
  }
  file.clear();
  file.seekg(start == "\xEF\xBB\xBF" ? 3 : 0);
  return file;
}

std::string read_text(const Path& path) {
  std::ostringstream text;
  text << open_text(path).rdbuf();
  return std::move(text).str();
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

void sync_folder(const Path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);  // some file systems refuse this for folders; there is no other way to ask
  close(descriptor);
}

}  // namespace twinstep
