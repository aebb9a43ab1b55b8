#pragma once

#include "harness/contract/errors.h"
#include "harness/contract/files.h"

#include <cstdlib>
#include <cstring>

namespace twinstep {

/// A new, empty folder, removed with all that is in it when this goes.
class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = std::filesystem::temp_directory_path() / "twinstep-XXXXXX";
    if (mkdtemp(name.data()) == nullptr)
      throw RunError("cannot create {}: {}", name, std::strerror(errno));
    path_ = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const Path& path() const { return path_; }

 private:
  Path path_;
};

}  // namespace twinstep
