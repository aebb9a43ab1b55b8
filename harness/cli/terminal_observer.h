#pragma once

#include "harness/io/stopwatch.h"

#include <optional>
#include <string>

namespace twinstep {

/// Shows what is going on, on stderr: in place on a terminal, a line each elsewhere.
void show_progress(const std::string& text);
void clear_progress();

/// The same for the steps of a loop. Quick ones would only flicker, or flood a log.
class ProgressLine {
 public:
  /// Shows the first text, and then one a second at most.
  void update(const std::string& text);

 private:
  std::optional<Stopwatch> shown_;
};

}  // namespace twinstep
