#pragma once

#include "harness/io/files.h"
#include "harness/io/process/child_process.h"
#include "harness/io/process/descriptor.h"

namespace twinstep {

/// A new, empty folder. It is removed with all that is in it when this is destroyed, or when
/// the process ends without unwinding, as on Ctrl-C.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const Path& path() const { return path_; }
  /// A child that is given this descriptor keeps the folder in being until it ends.
  int hold() const { return remover_input_.get(); }

 private:
  Path path_;
  // A shell removes the folder when its input closes, since a killed process cannot.
  std::optional<ChildProcess> remover_;
  Descriptor remover_input_;
};

}  // namespace twinstep
