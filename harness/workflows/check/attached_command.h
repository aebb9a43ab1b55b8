#pragma once

#include "harness/io/json.h"
#include "harness/io/observer.h"
#include "harness/io/process/process_tree.h"

#include <fstream>

namespace twinstep {

/// NAME=VALUE for each variable that has a Python give these options to twinstep/attach.py.
std::vector<std::string> recorder_environment(const Json& options);

/// A user's command, with our Python package attached to each of its Python processes. Those report
/// events, a line of JSON each (twinstep/capture/script_session.py). It ends when this is
/// destroyed.
class AttachedCommand {
 public:
  /// `options` go to twinstep/attach.py, with `scratch` added. With `timeout`, it has hung after
  /// that many seconds without a pass or an update. Without `protection`, its writes stand.
  AttachedCommand(const std::vector<std::string>& command, Json options,
                  const TemporaryFolder& scratch, std::optional<double> timeout,
                  const FileProtection* protection);

  /// Waits for at most that long. False once the command has ended, failed or hung. Throws the
  /// InputError that a process reports.
  bool watch(double seconds, Observer& observer);
  /// Says that it is alive, where the caller knows that by other means.
  void note_life();

  bool has(const std::string& event) const { return events_.contains(event); }
  /// As `has`, and forgets it.
  bool take(const std::string& event) { return events_.erase(event) > 0; }
  /// That of the last such event.
  std::string text_of(const std::string& event) const;
  /// Why it could not go on: the recorder's refusal or absence, a hang, or its exit code.
  std::optional<std::string> failure() const;
  bool has_hung() const { return hang_.has_value(); }
  /// For a command that ended well, and has not been recorded.
  std::string why_no_step(int64_t skip) const;

  ProcessTree& tree() { return tree_; }

 private:
  void read_events(Observer& observer);
  void look_for_hang();
  void look_for_unattached_python();

  Path scratch_;
  std::ifstream lines_;
  std::string line_;  // which a process may still be writing
  std::map<std::string, std::string> events_;
  ProcessTree tree_;
  std::optional<int> exit_code_;

  std::optional<double> timeout_;
  std::optional<std::string> hang_;
  bool in_oracle_ = false;  // which may rightly take long
  Stopwatch since_event_;
  double longest_silence_ = 0;
  Stopwatch since_look_;
  Stopwatch since_work_;
  ProcessUsage usage_;  // when `since_work_` began
  Stopwatch since_start_;
  bool told_of_wait_ = false;
};

}  // namespace twinstep
