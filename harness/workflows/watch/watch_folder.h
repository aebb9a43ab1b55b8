#pragma once

#include "harness/io/files.h"
#include "harness/io/process/descriptor.h"
#include "harness/result/watch_result.h"

namespace twinstep {

/// The folder of `watch --out`, which one process writes at a time. It overwrites no file that
/// another program or an earlier run has made.
class WatchFolder {
 public:
  /// Waits that long for another process to leave it. Throws InputError.
  WatchFolder(Path path, double patience_seconds);

  /// Nothing if it has none yet. Throws InputError if the file is not a watch's.
  std::optional<Json> read_result() const;
  /// Moves an earlier result and its steps to earlier-N.*, if it had any step.
  void set_earlier_aside() const;
  /// These throw RunError.
  void write_result(const Json& result) const;
  void add_step(int64_t optimizer, const RunPoint& point);

 private:
  Path path_;
  Descriptor lock_;
  std::ofstream steps_;
  int64_t lines_ = 0;
};

/// The `watch` table of such a result.
const Json& watch_of(const Json& result);

}  // namespace twinstep
