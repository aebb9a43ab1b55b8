#pragma once

#include "harness/io/process/proc_files.h"
#include "harness/io/process/protection/file_protection.h"

namespace twinstep {

/// A user's command with all that it starts, even in other sessions, as torchrun's ranks are. They
/// end when this is destroyed, or when this process dies. Their output goes to our stderr.
class ProcessTree {
 public:
  /// `environment` has NAME=VALUE. `scratch` is writable, and stays until the last process has
  /// ended. Without `protection`, all its writes stand. Throws RunError if it cannot be protected.
  ProcessTree(const std::vector<std::string>& command, const std::vector<std::string>& environment,
              const TemporaryFolder& scratch, const FileProtection* protection);
  ProcessTree(const ProcessTree&) = delete;
  ProcessTree& operator=(const ProcessTree&) = delete;
  ~ProcessTree();

  /// The command's exit code, as a shell gives it. Nothing if it still runs after that time.
  std::optional<int> wait_for(double seconds);

  std::vector<pid_t> members() const;
  /// With the supervisor's, which copies files for them.
  ProcessUsage usage() const;

  /// Stops all its processes where they are, until `thaw`.
  void freeze();
  void thaw();

 private:
  SocketPair lifeline_ = open_socket_pair();
  ChildProcess supervisor_;
  std::vector<pid_t> frozen_;
};

}  // namespace twinstep
