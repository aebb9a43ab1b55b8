#pragma once

// Ctrl-C, a scheduler and a closing terminal signal a whole process group. `train` then finishes
// its step and saves, which takes every rank.

#include <array>
#include <csignal>

namespace twinstep {

inline constexpr std::array kStopSignals{SIGINT, SIGTERM, SIGHUP};

/// From now on these signals only ask this process to stop.
void defer_stop_signals();
bool stop_signals_are_deferred();

/// Whether one has come while it was deferred or blocked, or `request_stop` was called.
bool stop_requested();
void request_stop();

}  // namespace twinstep
