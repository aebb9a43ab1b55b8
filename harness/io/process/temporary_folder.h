#pragma once

#include "harness/io/files.h"
#include "harness/io/process/cleanup.h"

namespace twinstep {

/// A new, empty folder. It is removed with all that is in it when this is destroyed, or when
/// the process ends without unwinding, as on Ctrl-C. If even that is prevented, as by a power cut,
/// the next process that makes one there removes it.
class TemporaryFolder {
 public:
  /// In TMPDIR. Throws RunError.
  TemporaryFolder();
  explicit TemporaryFolder(const Path& parent);

  const Path& path() const { return path_; }
  /// A child that is given this descriptor keeps the folder in being until it ends.
  int hold() const { return removal_ ? removal_->hold() : -1; }

 private:
  Path path_;
  std::optional<Cleanup> removal_;
};

/// Whether it is such a folder of any process, or the lock file beside one.
bool belongs_to_temporary_folder(const Path& path);

}  // namespace twinstep
