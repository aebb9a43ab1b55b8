#pragma once

#include "harness/workflows/job.h"

namespace twinstep {

/// The scenarios that the options name, read and checked.
class RunSet {
 public:
  explicit RunSet(const RunOptions& options);

  const Path& file(size_t index) const { return files_[index].path; }
  /// Judges and times each, as `run` does. Prints only progress.
  std::vector<ScenarioResult> run() const;

 private:
  struct File {
    Path path;
    bool named;  // asked for by name, not found in a folder
  };

  const RunOptions& options_;
  std::vector<File> files_;
  std::vector<Job> jobs_;
};

}  // namespace twinstep
