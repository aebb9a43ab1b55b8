#pragma once

#include "harness/io/process/temporary_folder.h"

namespace twinstep {

/// A user's command with all that it starts, even in other sessions, as torchrun's ranks are. They
/// end when this is destroyed, or when this process dies. Their output goes to our stderr.
class ProcessTree {
 public:
  /// The first argument of this program when it is the supervisor of such a tree.
  static constexpr std::string_view kSupervisorCommand = "--supervise";

  /// `environment` has NAME=VALUE. `scratch` stays until the last process has ended.
  ProcessTree(const std::vector<std::string>& command, const std::vector<std::string>& environment,
              const TemporaryFolder& scratch);
  ProcessTree(const ProcessTree&) = delete;
  ProcessTree& operator=(const ProcessTree&) = delete;
  ~ProcessTree();

  /// The command's exit code, as a shell gives it. Nothing if it still runs after that time.
  std::optional<int> wait_for(double seconds);

  /// What its processes have used so far.
  struct Usage {
    double processor_seconds = 0;
    double bytes_moved = 0;  // to and from files and pipes
  };
  Usage usage() const;

  /// Stops all its processes where they are, until `thaw`.
  void freeze();
  void thaw();

 private:
  std::vector<int> members() const;

  Descriptor lifeline_;  // the supervisor ends the tree when this closes
  std::optional<ChildProcess> supervisor_;
  std::vector<int> frozen_;
};

/// Runs `env` with these arguments, and returns its exit code once all its descendants are gone.
int supervise(std::vector<std::string> arguments);

}  // namespace twinstep
