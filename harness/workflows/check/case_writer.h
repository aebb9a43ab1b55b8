#pragma once

#include "harness/io/process/process_tree.h"
#include "harness/result/result.h"

namespace twinstep {

/// Throws InputError unless the folder is new or empty.
void require_room_for_case(const Path& folder);

/// Has the script's own Python make a case of a failure (docs/reference/results.md).
class CaseWriter {
 public:
  /// The recorder has left the step's code and inputs in `material`. `step` has all its
  /// comparisons. With `protects`, the user's imports change none of their files.
  CaseWriter(const Path& folder, const Path& material, const Divergence& failure,
             const Comparisons& step, bool protects);

  /// What became of it, as a note. Nothing if it is still at work after that time.
  std::optional<std::string> wait_for(double seconds);
  /// Gives up if it takes minutes.
  std::string finish();

 private:
  TemporaryFolder scratch_;
  std::unique_ptr<FileProtection> protection_;
  std::optional<ProcessTree> process_;
  Path folder_;
};

}  // namespace twinstep
