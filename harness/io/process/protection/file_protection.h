#pragma once

#include "harness/io/process/protection/view.h"
#include "harness/io/process/temporary_folder.h"

namespace twinstep {

/// Keeps the user's files safe from commands. What one writes goes to a layer in temporary folders,
/// where it and the later commands under this protection see it, and is discarded with this.
class FileProtection {
 public:
  /// Writes stand in these folders, which must exist, and in the caches.
  explicit FileProtection(const std::vector<Path>& writable);

  const ProtectionSpec& spec() const { return spec_; }
  /// See Cleanup::hold.
  std::vector<int> holds() const;

 private:
  void open_caches();

  TemporaryFolder on_disk_;
  std::optional<TemporaryFolder> in_memory_;
  std::optional<Cleanup> unused_caches_;
  ProtectionSpec spec_;
};

}  // namespace twinstep
