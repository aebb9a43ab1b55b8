#pragma once

// The one place where this program starts another.

#include "harness/io/files.h"

#include <cstdint>
#include <map>
#include <memory>
#include <optional>

namespace twinstep {

/// What becomes of a child when this process dies, even by SIGKILL.
enum class OnParentDeath : uint8_t {
  keep_running,
  /// It has a session of its own, so that a signal to our process group misses it too.
  outlive_group,
  /// The kernel kills it, and also does so when the thread that started it ends.
  kill_child,
  /// It leads a process group of its own, which is killed with all that it has started.
  /// Its descriptor 3 is taken for that.
  kill_group,
};

struct ChildSpec {
  std::string name;                    // for "cannot start <name>: ..."
  Path program = "/bin/sh";            // not looked up in PATH
  std::vector<std::string> arguments;  // from argv[0] on
  /// The child's descriptor, and ours that it is a copy of. The child also inherits those that this
  /// process inherited.
  std::map<int, int> descriptors;
  OnParentDeath on_parent_death = OnParentDeath::kill_child;
  std::vector<int> blocked_signals;
};

struct ExitStatus {
  int code = 0;    // as a shell gives it: 128 + the signal, if one ended the process
  int signal = 0;  // 0 if it exited
};

class ChildProcess {
 public:
  /// Throws RunError if it cannot be started.
  explicit ChildProcess(ChildSpec spec);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  /// Kills it and waits for it.
  ~ChildProcess();

  int id() const;
  /// Sends SIGKILL: to its whole process group, if it leads one.
  void kill();
  ExitStatus wait();
  /// Nothing if it still runs after that time.
  std::optional<ExitStatus> wait_for(double seconds);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace twinstep
