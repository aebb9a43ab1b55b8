#include "harness/judge/watch/incident_finder.h"

#include <fmt/format.h>

#include <cmath>
#include <utility>

namespace twinstep {
namespace {

constexpr double kLeastLossJump = 0.1;  // of the loss's highest level
constexpr double kLeastNormJump = 4;    // times the norm's level
constexpr double kUpdateAfterLostState = 2;
constexpr double kLargeChange = 2;  // of a setting
constexpr double kUsualMomentum = 0.9;
constexpr double kLeastShift = 1e-3;
constexpr int64_t kAftermath = 50;  // steps in which a change may take effect, or an incident fade
constexpr int64_t kHabitSteps = 20;
constexpr int64_t kMostSkippedSteps = 30;  // in which a loss scale falls by a factor of 10^9
constexpr int64_t kStalledSteps = 20;
constexpr int64_t kStepsOfReplicas = 5;  // that agree, before ranks are taken for replicas

double highest_usual_loss(const Series& loss, double spread = 1) {
  return loss.level() + spread * std::max(loss.margin(), kLeastLossJump * loss.highest_level());
}

// A norm that is no larger than it was early in the run has not jumped, however small it was since.
// Norms also climb when a model leaves a plateau. So a climb that follows no change to the run must
// go further, unless its last step is a jump by itself.
bool norm_jumps(const Series& series, double value, double spread, bool follows_change) {
  const double from =
      follows_change ? series.level() : std::min(series.peak(), kLeastNormJump * series.level());
  const double usual = std::max(series.level() + series.margin(), kLeastNormJump * from);
  return series.level() > 0 && value > std::max(spread * usual, series.highest_level());
}

double ratio_of(double one, double other) {
  return one == other ? 1 : one * other > 0 ? std::max(one / other, other / one) : INFINITY;
}

// A decay rate such as 0.999 matters by its distance from 1.
bool is_large(const SettingChange& change) {
  const bool are_shares = change.before < 1 && change.after < 1;
  return ratio_of(change.before, change.after) >= kLargeChange ||
         (are_shares && ratio_of(1 - change.before, 1 - change.after) >= kLargeChange);
}

std::string describe_shift(const char* subject, const Shift& shift) {
  const std::string size = std::isfinite(shift.relative)
                               ? fmt::format("by {:.3g}%", 100 * shift.relative)
                               : "beyond measure";
  return fmt::format("{} changed between updates, most of all {}, {}", subject, shift.what, size);
}

std::string describe_place(const StepReading& reading) {
  if (reading.loudest_share < 0.5) return "";
  return fmt::format(", {:.0f}% of it in {}", 100 * reading.loudest_share, reading.loudest_tensor);
}

std::string describe_rank(const StepReading& reading) {
  return reading.loudest_rank ? fmt::format(", most of all on rank {}", *reading.loudest_rank) : "";
}

}  // namespace

IncidentFinder::Alarm IncidentFinder::see(const StepReading& reading) {
  Track& track = tracks_[reading.optimizer];
  if (reading.last_update) see_last_update(track, *reading.last_update);
  if (reading.step == track.last_step) return std::exchange(alarm_, {});  // the run has ended
  track.last_step = reading.step;
  see_changes(track, reading);
  see_rates(track, reading);
  see_values(track, reading);
  if (!reading.skipped) see_stall(track, reading);
  return std::exchange(alarm_, {});
}

void IncidentFinder::see_last_update(Track& track, double norm) {
  const int64_t step = track.last_step;
  if (!std::isfinite(norm)) {
    if (std::exchange(track.is_finite, false))
      raise(step, Cause::not_finite, "the update is not finite, though the gradient is");
    return;
  }
  const double rate = track.rates.rate();
  if (rate <= 0) return;
  const double value = norm / rate;
  const double times = value / track.update.level();
  const bool lost_state = suspect_ && suspect_->is_of_state && suspect_->step == step &&
                          std::isfinite(times) && times >= kUpdateAfterLostState &&
                          kLargeChange * rate > track.earlier_rate;
  if (lost_state ||
      norm_jumps(track.update, value, track.lasting_spread, recent_change(step).has_value())) {
    raise(step, Cause::update_jump,
          fmt::format("the update is {:.3g} times as long as usual at its rate", times));
  }
  track.update.add(value, track.lasting_spread);
}

void IncidentFinder::see_rates(Track& track, const StepReading& reading) {
  track.earlier_rate = track.rates.rate();
  const std::optional<RateEvent> event = track.rates.see(reading);
  if (!event) return;
  if (event->kind == RateEvent::Kind::restart) {
    excused_until_ = reading.step + kAftermath;
  } else if (event->kind == RateEvent::Kind::stair) {
    suspect(track, "rate", {event->step, event->cause, event->text});
  } else {
    report({event->step, event->cause, {event->text}}, reading.step);
  }
}

void IncidentFinder::see_changes(Track& track, const StepReading& reading) {
  const int64_t step = reading.step;
  if (reading.stale)
    suspect(track, "stale", {step, Cause::stale_gradient, "the last gradient was not zeroed"});
  for (const SettingChange& each : reading.settings) {
    if (!is_large(each)) continue;
    suspect(track, each.name,
            {step, Cause::setting_changed,
             fmt::format("the optimizer's {} goes from {:g} to {:g}", each.name, each.before,
                         each.after)});
  }
  if (!(reading.state.relative < kLeastShift)) {
    suspect(track, "state",
            {.step = step,
             .text = describe_shift("the optimizer's state", reading.state),
             .is_of_state = true});
  }
  if (!(reading.weights.relative < kLeastShift))
    suspect(track, "weights",
            {.step = step, .text = describe_shift("the weights", reading.weights)});

  if (reading.replicas_agree) {
    ++track.steps_in_agreement;
  } else if (std::exchange(track.steps_in_agreement, 0) >= kStepsOfReplicas) {
    // Weights that only the last update can have parted were parted in that step.
    const bool is_now = suspect_ && suspect_->step == step;
    Incident found{step - (is_now ? 0 : 1),
                   Cause::replicas_differ,
                   {"the replicas' weights, which were the same on all ranks, drift apart"}};
    if (is_now) found.findings.push_back(suspect_->text);
    report(std::move(found), step);
  }
}

void IncidentFinder::see_values(Track& track, const StepReading& reading) {
  const int64_t step = reading.step;
  const double loss = reading.loss.value_or(0);
  track.skipped_steps = reading.skipped ? track.skipped_steps + 1 : 0;
  const bool is_overflow = reading.skipped && track.skipped_steps < kMostSkippedSteps;
  if (!std::isfinite(loss) || (!is_overflow && !std::isfinite(reading.gradient))) {
    const std::string text = !std::isfinite(loss)
                                 ? "the loss is not finite" + describe_rank(reading)
                             : reading.skipped ? "the gradient is not finite at any loss scale"
                                               : "the gradient is not finite, though the loss is";
    if (std::exchange(track.is_finite, false))
      alarm_.is_of_the_passes |= raise(step, Cause::not_finite, text);
    return;
  }
  track.is_finite = true;
  if (reading.skipped) return;
  // A sum grows with its batch, and a mean over few examples is noisier.
  const double usual_tokens = track.tokens.level();
  track.spread =
      reading.tokens > 0 && usual_tokens > 0 ? ratio_of(reading.tokens, usual_tokens) : 1;
  track.lasting_spread = std::max(track.spread, kUsualMomentum * track.lasting_spread);
  track.tokens.add(reading.tokens);

  if (reading.loss) {
    alarm_.has_recovered |= spike_ && spike_->first == step - 1 && loss <= spike_->second;
    const double highest = highest_usual_loss(track.loss, track.spread);
    const bool follows =
        suspect_ && recent_change(step) && loss > track.spread * suspect_->highest_loss;
    const std::string text = fmt::format("the loss jumps from {:.4g} to {:.4g}{}",
                                         track.loss.level(), loss, describe_rank(reading));
    const int rise = loss > highest ? track.loss.steps_of_rise() : 0;
    if ((follows || loss > highest) && raise(step - rise, Cause::loss_jump, text)) {
      alarm_.is_of_the_passes = true;
      if (rise == 0) spike_ = {step, highest};
    }
    track.loss.add(loss, track.spread);
  }
  if (norm_jumps(track.gradient, reading.gradient, track.spread, recent_change(step).has_value())) {
    alarm_.is_of_the_passes |=
        raise(step, Cause::gradient_jump,
              fmt::format("the gradient's norm jumps from {:.3g} to {:.3g}{}",
                          track.gradient.level(), reading.gradient, describe_place(reading)));
  }
  track.gradient.add(reading.gradient, track.spread);
}

void IncidentFinder::see_stall(Track& track, const StepReading& reading) {
  if (reading.gradient != 0) {
    if (std::exchange(track.steps_without_gradient, 0) > 0) track.steps_with_gradient = 0;
    ++track.steps_with_gradient;
  } else if (++track.steps_without_gradient == kStalledSteps &&
             track.steps_with_gradient >= kAftermath) {
    report({reading.step - kStalledSteps + 1,
            Cause::no_gradient,
            {"the gradient becomes zero, and stays so"}},
           reading.step);
  }
}

void IncidentFinder::suspect(const Track& track, const std::string& kind, Suspect found) {
  const auto [last, is_new] = last_seen_.try_emplace(kind, found.step);
  const bool is_habit = !is_new && found.step - last->second <= kHabitSteps;
  last->second = found.step;
  if (is_habit) return;
  alarm_.has_news |= is_new;
  found.highest_loss = highest_usual_loss(track.loss);
  suspect_ = std::move(found);
}

std::optional<int64_t> IncidentFinder::recent_change(int64_t step) const {
  if (!suspect_ || step < suspect_->step || step > suspect_->step + kAftermath) return std::nullopt;
  return suspect_->step;
}

bool IncidentFinder::raise(int64_t step, Cause cause, const std::string& text) {
  const std::string then = fmt::format("at step {} {}", step, text);
  if (cause == Cause::not_finite && step <= quiet_until_) alarm_.sequel = then;
  if (step <= quiet_until_ || (cause != Cause::not_finite && step <= excused_until_)) return false;
  if (!suspect_ || !recent_change(step)) return report({step, cause, {text}}, step);
  // A higher rate rightly stirs up the gradient, so only the loss counts against it.
  if (suspect_->cause == Cause::rate_jump && cause != Cause::loss_jump &&
      cause != Cause::not_finite)
    return false;
  return report(
      {suspect_->step, suspect_->cause, {suspect_->text, step == suspect_->step ? text : then}},
      step);
}

bool IncidentFinder::report(Incident incident, int64_t now) {
  if (now <= quiet_until_ || accepted_.contains(incident.cause)) return false;
  quiet_until_ = now + kAftermath;
  alarm_.incident = std::move(incident);
  alarm_.has_news = true;
  return true;
}

}  // namespace twinstep
