#include "harness/io/process/stop_signals.h"

#include <algorithm>
#include <atomic>

namespace twinstep {
namespace {

std::atomic<bool> stop_asked = false;
std::atomic<bool> stops_deferred = false;

bool is_ignored(int signal) {
  struct sigaction now{};
  sigaction(signal, nullptr, &now);
  return now.sa_handler == SIG_IGN;
}

// Under nohup a hang-up means nothing.
bool asks_to_stop(int signal) { return signal != SIGHUP || !is_ignored(signal); }

}  // namespace

// The handler stays for a second signal, since a launcher passes on one that its ranks got too.
void defer_stop_signals() {
  struct sigaction action{};
  action.sa_handler = [](int) { stop_asked = true; };
  action.sa_flags = SA_RESTART;
  for (const int signal : kStopSignals) {
    if (asks_to_stop(signal)) sigaction(signal, &action, nullptr);
  }
  stops_deferred = true;
}

bool stop_signals_are_deferred() { return stops_deferred; }

bool stop_requested() {
  sigset_t pending;
  sigpending(&pending);
  return stop_asked || std::ranges::any_of(kStopSignals, [&](int signal) {
           return sigismember(&pending, signal) == 1 && asks_to_stop(signal);
         });
}

void request_stop() { stop_asked = true; }

}  // namespace twinstep
