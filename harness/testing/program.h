#pragma once

#include "harness/io/json.h"
#include "harness/testing/fixtures.h"

#include <sys/types.h>

namespace twinstep::testing {

using Words = std::vector<std::string>;

struct Ending {
  int exit_code = -1;  // 128 + the signal, if one ended it
  std::string out;
  std::string err;
  Json json;  // what --json got; null if nothing

  const Json& scenario() const { return json.at("scenarios").at(0); }
};

/// The twinstep program, running in a process group of its own, with --json added.
class RunningProgram {
 public:
  /// `before` comes ahead of the program's path, as `env RANK=0` would.
  explicit RunningProgram(const Words& arguments, const Words& before = {});
  RunningProgram(const RunningProgram&) = delete;
  RunningProgram& operator=(const RunningProgram&) = delete;
  /// Kills it if it still runs.
  ~RunningProgram();

  pid_t pid() const { return pid_; }
  /// Its ranks' processes, in order.
  std::vector<pid_t> children() const;
  std::string err_so_far() const { return read_text(scratch_.path() / "err"); }
  Ending wait();

 private:
  Scratch scratch_;
  pid_t pid_ = 0;
};

inline Ending run_program(const Words& arguments, const Words& before = {}) {
  return RunningProgram(arguments, before).wait();
}

/// Polls until `condition` holds. False if it has not after a minute.
bool eventually(const std::function<bool()>& condition);

/// Whether the process exists and is not a zombie.
bool is_running(pid_t pid);

/// Appends --set for each assignment.
Words with_settings(Words arguments, const Words& assignments);

/// A scenario of a very small Llama, whose steps take milliseconds.
Path write_small_scenario(const Scratch& scratch, const std::string& more_tables = "");

}  // namespace twinstep::testing
