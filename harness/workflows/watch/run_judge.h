#pragma once

#include "harness/judge/watch/incident_finder.h"
#include "harness/workflows/check/case_writer.h"
#include "harness/workflows/check/trace_check.h"
#include "harness/workflows/watch/watch_folder.h"

namespace twinstep {

/// Hears a watched run's numbers, asks it for more evidence where they call for that, and keeps its
/// result. harness/python/twinstep/watching/monitor.py is the other side.
class RunJudge {
 public:
  /// Throws InputError.
  explicit RunJudge(const Json& options);

  void hear(const Json& message, const AskForRun& ask);
  /// What the run is to do or say next.
  Json orders();
  /// Writes the result if it is out of date.
  void keep_current();
  /// `reason` is empty if the run itself has ended.
  void end(const std::string& reason);
  void finish_case();

 private:
  void hear_step(const StepReading& reading);
  void hear_repetition(const Repetition& repetition);
  void judge_update(const Path& trace);
  void judge_step(const Path& trace, double seconds, const AskForRun& ask);
  void record_step(const StepReading& reading);
  bool is_step_due() const;
  void add_incident(Incident incident);
  /// The incident that evidence about this step may still explain, or null.
  Incident* open_incident();
  void blame(int64_t step, const ScenarioResult& judged);
  void want_case(const Divergence& failure, Comparisons step);
  void start_case();

  int64_t every_;  // 0: as often as costs little
  bool stops_;
  Path case_folder_;  // empty once no further one is wanted
  Demands demands_;
  WatchFolder folder_;
  WatchResult result_;
  IncidentFinder finder_;
  TemporaryFolder scratch_;
  Json orders_ = Json::object();

  int64_t step_ = 0;
  int64_t steps_heard_ = 0;
  std::map<int64_t, RunPoint> awaiting_update_;  // by optimizer
  std::optional<Repetition> control_;
  bool awaits_control_ = false;
  int64_t noticed_at_ = 0;  // the step at which the last incident showed
  bool is_untold_ = false;
  std::optional<int64_t> update_to_judge_;

  int64_t next_judged_ = 0;
  double seconds_until_judged_ = 0;
  Stopwatch since_judged_;
  int64_t judged_steps_ = 0;
  int64_t unplanned_steps_ = 0;   // that were judged because something changed
  std::optional<Stage> doubted_;  // which failed narrowly in the last judged step
  std::set<std::string> known_failures_;

  std::optional<std::pair<Divergence, Comparisons>> failure_for_case_;
  std::optional<CaseWriter> case_;
  bool is_dirty_ = true;
  bool is_urgent_ = true;
  Stopwatch since_written_;
};

}  // namespace twinstep
