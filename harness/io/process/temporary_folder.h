#pragma once

#include "harness/io/files.h"

#include <cstdio>

namespace twinstep {

/// A new, empty folder. It is removed with all that is in it when this goes, or when the process
/// ends without unwinding, as on Ctrl-C.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const Path& path() const { return path_; }

 private:
  Path path_;
  FILE* remover_ = nullptr;  // the input of a shell, which removes the folder when that closes
};

}  // namespace twinstep
