#pragma once

// Where the time of a step goes.

#include "harness/io/json.h"

#include <functional>

namespace twinstep {

/// A named stretch of work. Times are seconds on a clock that a machine's processes share.
struct TimedSpan {
  std::string name;
  int thread = 0;  // 0 is the one that takes the step
  double begin = 0;
  double end = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TimedSpan, name, thread, begin, end)

/// One rank's spans, by their beginnings. The first is the whole step.
using Timeline = std::vector<TimedSpan>;

/// Runs `step`, and collects the user scopes that LibTorch's profiling hooks report meanwhile:
/// ours, and those of its collectives. `settle` waits for the device, so that queued work counts
/// where it was queued.
Timeline record_timeline(const std::function<void()>& step, const std::function<void()>& settle);

/// Seconds by name, the longest first. What no span covers is "other".
using TimeShares = std::vector<std::pair<std::string, double>>;

/// Phases are the outermost spans within the step, and operations the innermost spans within
/// phases. Each list adds up to the step, and is a mean over the ranks.
TimeShares time_by_phase(const std::vector<Timeline>& ranks);
TimeShares time_by_operation(const std::vector<Timeline>& ranks);

/// Of an update that overlaps the model's work, as means over the ranks.
struct UpdateSeconds {
  double all = 0;     // with the gradient's norm
  double waited = 0;  // by the step's own thread, or spent on it there
};
UpdateSeconds time_of_update(const std::vector<Timeline>& ranks);

/// The Trace Event format that Perfetto and chrome://tracing open: a process for each rank.
Json chrome_trace(const std::vector<Timeline>& ranks);

}  // namespace twinstep
