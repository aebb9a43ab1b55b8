#pragma once

#include "harness/io/stopwatch.h"

#include <optional>
#include <string>

namespace twinstep {

/// Hears from long work while it runs. This base class ignores everything.
class Observer {
 public:
  virtual ~Observer() = default;

  /// What is going on now. It replaces the last progress.
  virtual void progress(const std::string& /*text*/) {}
  /// Progress on a line of its own, while a child process writes to the terminal too.
  virtual void milestone(const std::string& /*text*/) {}
  /// The last progress is over, and a child process may write to the terminal next.
  virtual void end_progress() {}
  /// What the user should know before the work ends. The result has it too.
  virtual void notice(const std::string& /*text*/) {}
};

/// Progress through the steps of a loop. Quick steps would only flicker, or flood a log.
class LoopProgress {
 public:
  explicit LoopProgress(Observer& observer) : observer_(observer) {}

  /// Passes on the first text, and then one a second at most.
  void update(const std::string& text) {
    if (since_last_ && since_last_->seconds() < 1) return;
    observer_.progress(text);
    since_last_.emplace();
  }
  /// The next text is passed on in any case.
  void restart() { since_last_.reset(); }

 private:
  Observer& observer_;
  std::optional<Stopwatch> since_last_;
};

}  // namespace twinstep
