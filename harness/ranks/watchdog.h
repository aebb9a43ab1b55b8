#pragma once

#include "optimized/collectives/c10d_group.h"

#include <atomic>
#include <future>

namespace twinstep {

/// Notices a lost rank among those of a launcher, where no parent process watches them. Rank 0
/// trades heartbeats with each of the others, on a thread and connections of their own.
/// The thread cannot be interrupted, so this must live until the process exits.
class Watchdog {
 public:
  /// Ends the process with this message. Called a moment after a loss, if the process has not ended
  /// by itself: its main thread may be stuck in a collective.
  using GiveUp = std::function<void(const std::string& message)>;

  Watchdog(optimized::Rendezvous rendezvous, GiveUp give_up);
  ~Watchdog();

  void set_stall_seconds(double seconds) { stall_seconds_ = seconds; }
  /// After this, a rank that leaves is not a loss.
  void disarm() { armed_ = false; }

  /// "rank N died" or "rank N stalled", if that is found within a moment.
  std::optional<std::string> loss() const;

 private:
  std::string watch();

  c10::intrusive_ptr<c10d::Backend> peers_;
  std::atomic<double> stall_seconds_ = 60;
  std::atomic<bool> armed_ = true;
  std::promise<std::string> found_;
  std::shared_future<std::string> loss_ = found_.get_future();
};

}  // namespace twinstep
