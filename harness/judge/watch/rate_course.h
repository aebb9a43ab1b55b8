#pragma once

#include "harness/spec/watching.h"

#include <deque>

namespace twinstep {

/// Something that an optimizer's rates did.
struct RateEvent {
  enum class Kind : uint8_t {
    restart,  // back to no more than it has been
    stair,    // to a new height, but one that the optimizer was made with, as in a warm-up
    fault
  };

  Kind kind = Kind::fault;
  int64_t step = 0;
  Cause cause = Cause::rate_jump;
  std::string text;
};

/// Follows the rates of one optimizer, without knowing its schedule.
class RateCourse {
 public:
  std::optional<RateEvent> see(const StepReading& reading);
  /// The highest of its groups', in the last step.
  double rate() const { return turns_.empty() ? 0 : turns_.back().rate; }

 private:
  /// A rate, and the first step that had it.
  struct Turn {
    int64_t step = 0;
    double rate = 0;
  };

  std::optional<RateEvent> find_jump(const StepReading& reading) const;
  std::optional<RateEvent> find_overrun() const;

  std::vector<double> last_;
  std::vector<double> highest_;
  std::deque<Turn> turns_;
  double peak_ = 0;
  bool has_overrun_ = false;
};

}  // namespace twinstep
