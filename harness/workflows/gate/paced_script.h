#pragma once

#include "harness/workflows/check/attached_command.h"
#include "harness/workflows/check/recording.h"

namespace twinstep {

/// One step of a user's script, from the beginning of an update to that of the next.
struct ScriptStep {
  double seconds = 0;
  std::vector<std::array<int64_t, 2>> documents;  // tokens and targets, of all ranks
  int64_t resident_bytes = 0;                     // the peaks so far, of the largest rank
  int64_t gpu_bytes = 0;
  int64_t ranks = 1;
};

/// A training script that takes steps only in its turns (twinstep/recording/pacing.py). Between
/// them all its processes are stopped, so that its loaders cannot work ahead, nor its threads spin.
class PacedScript {
 public:
  /// Starts it. The documents of `data_ranks` count; if there are none, those of all.
  PacedScript(std::string name, const std::string& command, const std::vector<int64_t>& data_ranks,
              const RecordingRequest& request);

  /// Waits until it is about to take its first update. False if that takes more than `patience`
  /// seconds. This and `take` throw RunError if it fails or hangs.
  bool await_start(double patience);
  /// Fewer if it ends.
  std::vector<ScriptStep> take(int64_t steps, double patience);

 private:
  bool read_until_held(std::vector<ScriptStep>& steps, double patience);
  bool read_lines(std::vector<ScriptStep>& steps);

  std::string name_;
  TemporaryFolder scratch_;
  Descriptor turns_;
  Descriptor steps_;
  std::unique_ptr<FileProtection> protection_;
  AttachedCommand command_;
  std::string line_;
  bool ended_ = false;
};

}  // namespace twinstep
