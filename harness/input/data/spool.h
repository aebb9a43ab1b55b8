#pragma once

#include "harness/io/errors.h"
#include "harness/io/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>

namespace twinstep {

/// A temporary file without a name, so that it goes with this process however that ends.
class Spool {
 public:
  Spool() {
    std::string name = std::filesystem::temp_directory_path() / "twinstep-XXXXXX";
    descriptor_ = mkostemp(name.data(), O_CLOEXEC);
    require(descriptor_ >= 0);
    out_.open(name, std::ios::binary);
    unlink(name.c_str());
  }
  Spool(const Spool&) = delete;
  Spool& operator=(const Spool&) = delete;
  ~Spool() { close(descriptor_); }

  Path path() const { return fmt::format("/proc/{}/fd/{}", getpid(), descriptor_); }

  /// Returns the line's offset.
  int64_t append(const std::string& line) {
    require(!(out_ << line << '\n').fail());
    return std::exchange(size_, size_ + std::ssize(line) + 1);
  }
  void flush() { require(!out_.flush().fail()); }

 private:
  static void require(bool succeeded) {
    if (succeeded) return;
    throw RunError(
        "cannot write a temporary copy of the data ({}); set TMPDIR to a folder with room",
        std::strerror(errno));
  }

  int descriptor_;
  std::ofstream out_;
  int64_t size_ = 0;
};

}  // namespace twinstep
