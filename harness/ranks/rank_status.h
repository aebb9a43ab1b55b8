#pragma once

#include "harness/ranks/message.h"

#include <optional>

namespace twinstep {

/// What the parent knows of one rank during a command.
struct RankStatus {
  std::optional<Message> reply;
  /// How it was lost, worded to follow "rank N". Empty while it lives.
  std::string loss;
  /// It failed or aborted after waiting for as long as a collective may.
  bool timed_out = false;
  /// Set if it still sends heartbeats, but its step has stood still for these seconds.
  std::optional<double> stuck_seconds;

  bool has_error() const { return reply && is_error(*reply); }
  bool failed() const { return has_error() || !loss.empty() || timed_out || stuck_seconds; }
  bool pending() const { return !reply && !failed(); }
};

/// Throws for the likeliest cause of a failed command. One rank's failure makes the collectives of
/// the others fail too, so the order is: a lost rank, an error of a rank's own, a hang, any error.
[[noreturn]] void throw_cause(const std::vector<RankStatus>& ranks);

}  // namespace twinstep
