#pragma once

#include "harness/judge/watch/rate_course.h"
#include "harness/judge/watch/series.h"

#include <map>
#include <set>

namespace twinstep {

/// Finds where a run's numbers jump or stop being finite, and what moved before they did.
class IncidentFinder {
 public:
  struct Alarm {
    std::optional<Incident> incident;
    bool is_of_the_passes = false;  // of this step, which can still be repeated
    bool has_news = false;          // something changed, so that the next step is worth judging
    std::string sequel;             // to the last incident
    bool has_recovered = false;     // the loss is as before, one step after it jumped
  };

  explicit IncidentFinder(std::set<Cause> accepted) : accepted_(std::move(accepted)) {}

  Alarm see(const StepReading& reading);
  /// The step at which something last changed, if that was just before this one.
  std::optional<int64_t> recent_change(int64_t step) const;

 private:
  /// Of one optimizer.
  struct Track {
    Series loss;
    Series gradient;
    Series update;  // over the rate
    Series tokens;
    RateCourse rates;
    int64_t last_step = 0;
    double earlier_rate = 0;    // of the step before that
    double spread = 1;          // by which that step's tokens may have widened its numbers
    double lasting_spread = 1;  // the same, of the updates that its momentum is in
    int64_t skipped_steps = 0;
    int64_t steps_with_gradient = 0;  // in a row, before those without
    int64_t steps_without_gradient = 0;
    int64_t steps_in_agreement = 0;
    bool is_finite = true;
  };

  /// A change that is no incident unless something follows from it.
  struct Suspect {
    int64_t step = 0;
    Cause cause = Cause::state_changed;
    std::string text;
    double highest_loss = 0;  // that would have been no jump before it
    bool is_of_state = false;
  };

  void see_last_update(Track& track, double norm);
  void see_rates(Track& track, const StepReading& reading);
  void see_changes(Track& track, const StepReading& reading);
  void see_values(Track& track, const StepReading& reading);
  void see_stall(Track& track, const StepReading& reading);
  /// Only what the run does not do all the time is suspected.
  void suspect(const Track& track, const std::string& kind, Suspect found);
  /// Of a symptom, which is put down to the suspect if there is one. False if it is no new
  /// incident.
  bool raise(int64_t step, Cause cause, const std::string& text);
  bool report(Incident incident, int64_t now);

  std::set<Cause> accepted_;
  std::map<int64_t, Track> tracks_;
  std::optional<Suspect> suspect_;
  std::map<std::string, int64_t> last_seen_;         // each kind of change
  int64_t excused_until_ = 0;                        // after a restart of the schedule
  int64_t quiet_until_ = 0;                          // after an incident
  std::optional<std::pair<int64_t, double>> spike_;  // the step, and the highest usual loss
  Alarm alarm_;
};

}  // namespace twinstep
