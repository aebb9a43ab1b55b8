#include "harness/judge/watch/rate_course.h"

#include <fmt/format.h>

#include <algorithm>

namespace twinstep {
namespace {

constexpr double kSuddenRise = 3;  // a linear warm-up at most doubles
constexpr double kBeyondPlan = 2;
constexpr int64_t kStepsAtZero = 20;
constexpr size_t kTurnsOfAValley = 5;
constexpr double kValleyDepth = 0.2;  // of the peak

}  // namespace

std::optional<RateEvent> RateCourse::see(const StepReading& reading) {
  if (reading.rates.empty()) return std::nullopt;
  std::optional<RateEvent> event = find_jump(reading);
  last_ = reading.rates;
  highest_.resize(last_.size());
  for (size_t i = 0; i < last_.size(); ++i) highest_[i] = std::max(highest_[i], last_[i]);

  const double now = std::ranges::max(last_);
  peak_ = std::max(peak_, now);
  if (turns_.empty() || now != rate()) turns_.push_back({reading.step, now});
  if (turns_.size() > kTurnsOfAValley) turns_.pop_front();
  if (now == 0 && peak_ > 0 && reading.step - turns_.back().step == kStepsAtZero) {
    has_overrun_ = true;
    return RateEvent{.step = turns_.back().step,
                     .cause = Cause::schedule_overrun,
                     .text = "the rate reaches zero and stays there, while the run goes on"};
  }
  if (const auto overrun = has_overrun_ ? std::nullopt : find_overrun()) {
    has_overrun_ = true;
    return overrun;
  }
  return event;
}

std::optional<RateEvent> RateCourse::find_jump(const StepReading& reading) const {
  std::optional<RateEvent> found;
  for (size_t i = 0; i < last_.size() && last_.size() == reading.rates.size(); ++i) {
    const double now = reading.rates[i];
    if (now <= kSuddenRise * last_[i]) continue;
    using enum RateEvent::Kind;
    const bool is_planned = highest_[i] == 0 || now <= kBeyondPlan * reading.declared_rate;
    const auto kind = now <= kBeyondPlan * highest_[i] ? restart : is_planned ? stair : fault;
    if (found && found->kind >= kind) continue;
    const std::string whose = last_.size() > 1 ? fmt::format(" of group {}", i) : "";
    found = {kind, reading.step, Cause::rate_jump,
             fmt::format("the rate{} jumps from {:.3g} to {:.3g}", whose, last_[i], now)};
  }
  return found;
}

// A cosine that runs past its end has a round valley. A restart or a cycle has a corner there.
std::optional<RateEvent> RateCourse::find_overrun() const {
  if (turns_.size() < kTurnsOfAValley) return std::nullopt;
  const auto at = [&](size_t i) { return turns_[i].rate; };
  if (at(2) > std::min({at(1), at(3), kValleyDepth * peak_})) return std::nullopt;
  const auto bend = [&](size_t i) { return at(i - 1) - 2 * at(i) + at(i + 1); };
  const auto [least, most] = std::minmax({bend(1), bend(2), bend(3)});
  if (!(least > most / 4)) return std::nullopt;
  const std::string lowest = at(2) < at(3) / 2 ? "zero" : fmt::format("{:.3g}", at(2));
  return RateEvent{
      .step = turns_[3].step,
      .cause = Cause::schedule_overrun,
      .text = fmt::format("the rate reaches {} and climbs again: its cosine has run past its end, "
                          "as when the schedule is stepped once for each rank or micro-batch",
                          lowest)};
}

}  // namespace twinstep
