#pragma once

#include "harness/io/json.h"
#include "harness/io/stopwatch.h"

#include <mutex>

namespace twinstep {

/// Follows how far a rank has come with its command, so that a hang is known by its length and not
/// by the words of a library's error. Any thread may call it.
class StepWatch {
 public:
  /// The timeout of collectives. Until it is set, the rank never counts as timed out.
  void set_timeout(double seconds);

  void begin_command(bool must_move_on);
  void begin_micro_batch();

  /// Fields for a heartbeat or an error reply:
  /// - `timed_out`: a failure at this moment is most likely a collective's timeout;
  /// - `micro_batches`, if the command `must_move_on`: the count of those begun.
  Json report() const;

 private:
  mutable std::mutex mutex_;
  double timeout_seconds_ = INFINITY;
  Stopwatch command_;
  Stopwatch micro_batch_;
  std::optional<int64_t> micro_batches_;
};

/// Whether a rank that fails now has most likely timed out in a collective. The command is at least
/// as old as that collective. The newest micro-batch may be younger, since collectives do not
/// block; but if it is much younger, the step was moving and the failure is of another kind.
inline bool looks_like_timeout(double command_seconds, double micro_batch_seconds, double timeout) {
  return command_seconds >= timeout && micro_batch_seconds >= timeout / 2;
}

}  // namespace twinstep
