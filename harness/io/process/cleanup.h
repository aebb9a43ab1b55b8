#pragma once

#include "harness/io/process/child_process.h"
#include "harness/io/process/descriptor.h"

namespace twinstep {

/// A shell command that runs when this is destroyed, or when this process ends without unwinding,
/// even if its whole process group is killed. Its output is dropped.
class Cleanup {
 public:
  /// The shell keeps a copy of `lock` open until it is done.
  explicit Cleanup(const std::string& command, std::optional<int> lock = std::nullopt);
  Cleanup(const Cleanup&) = delete;
  Cleanup& operator=(const Cleanup&) = delete;
  ~Cleanup();

  /// A child that is given this descriptor puts the command off until it has ended.
  int hold() const { return input_.get(); }

 private:
  std::optional<ChildProcess> shell_;  // which waits for its input to close
  Descriptor input_;
};

}  // namespace twinstep
