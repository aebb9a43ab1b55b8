#pragma once

#include "harness/result/result.h"
#include "harness/spec/watching.h"

namespace twinstep {

/// A step's numbers, or the largest of several steps'. NaN counts as the largest.
struct RunPoint {
  int64_t step = 0;  // the first
  std::optional<double> loss;
  double rate = 0;
  double gradient = 0;
  std::optional<double> update;
  double tokens = 0;
};

/// A run's numbers, in a bounded number of points. No spike is averaged away.
class RunHistory {
 public:
  void add(const RunPoint& point);
  Json json() const;

 private:
  std::vector<RunPoint> points_;
  int64_t steps_per_point_ = 1;
  int64_t steps_in_last_ = 0;
};

/// What is known of a watched run. Its size is bounded.
class WatchResult {
 public:
  /// `run` tells it from an earlier one in the same folder.
  WatchResult(std::string name, std::string command, std::string run);

  void add_step(const RunPoint& point);
  void add_incident(Incident incident);
  /// Null if there is none, or it was one too many to keep.
  Incident* last_incident();
  /// `judged` holds that one step.
  void add_judged(int64_t step, ScenarioResult judged);
  void add_notice(const std::string& notice);
  void end() { has_ended_ = true; }
  /// Takes over the incidents of an earlier process of the same run.
  void follow(const Json& earlier);

  Json json() const;

 private:
  ScenarioResult scenario() const;

  std::string name_;
  std::string command_;
  std::string run_;
  int64_t steps_ = 0;
  int64_t last_step_ = 0;
  RunHistory history_;
  std::vector<Incident> incidents_;
  Json earlier_incidents_ = Json::array();
  int64_t incident_count_ = 0;
  std::vector<std::pair<int64_t, std::string>> judged_;  // the last ones' verdicts
  std::map<std::string, int64_t> verdict_counts_;
  ScenarioResult shown_{.setup = "-", .assurance = no_assurance()};  // the most telling of them
  std::vector<Warning> warnings_;
  std::vector<std::string> notices_;
  bool has_ended_ = false;
};

std::string message_of(const Incident& incident);
/// From such a result's JSON, for the terminal.
std::string format_watch(const Json& result);

}  // namespace twinstep
