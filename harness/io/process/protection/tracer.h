#pragma once

#include "harness/io/process/protection/stopped_call.h"

namespace twinstep {

/// Runs a program, and all that it starts, in a view of the files. ptrace stops each call that
/// names a file, so it does not matter what language or library makes it. The kernel kills them all
/// if the tracer dies.
class Tracer {
 public:
  /// `arguments` begin with the program's path. Throws std::runtime_error, with nothing run, if the
  /// system does not allow it. It forks, so this process must have no other threads yet.
  Tracer(const ProtectionSpec& spec, std::vector<std::string> arguments);

  /// Serves its calls until it ends. Gives its exit code, as a shell does.
  int run();

 private:
  void on_stop(pid_t thread, int status);

  View view_;
  pid_t program_ = 0;
  std::map<pid_t, StoppedCall> redirected_;  // calls that have not ended
};

}  // namespace twinstep
