#include "harness/workflows/watch/run_judge.h"

#include "harness/input/trace/reading_json.h"
#include "harness/io/errors.h"
#include "harness/judge/watch/explanation.h"
#include "harness/timing/threads.h"

#include <cmath>

namespace twinstep {
namespace {

constexpr double kSecondsOutOfDate = 2;
constexpr int64_t kControlStep = 5;
constexpr int64_t kStepsOfEvidence = 2;  // after an incident has shown
constexpr int64_t kFewestStepsBetween = 100;
constexpr double kJudgingShare = 0.005;  // of the run's time
constexpr int64_t kStepsUntilSecondTry = 10;
constexpr int64_t kMostUnplannedSteps = 20;
// A run is judged many times, so a failure within this many allowances must come twice in a row.
constexpr double kNarrowFailure = 10;

Demands demands_in(const Json& options) {
  Demands demands{.required = training_stages()};
  for (const std::string name : options.at("accept")) {
    const std::optional<Cause> cause = cause_named(name);
    if (!cause) throw InputError("{} is no cause; see docs/reference/causes.md", name);
    demands.accepted.insert(*cause);
  }
  return demands;
}

ScenarioResult judge_trace(const Path& trace, const Demands& demands, const AskForRun& ask) {
  TraceCheck check(trace, demands);
  while (check.has_next_step()) check.judge_next_step(ask);
  Observer silent;
  ScenarioResult result = check.finish(silent);
  rest_threads();
  std::filesystem::remove_all(trace);
  return result;
}

std::string kind_of_failure(const Comparison& failure) {
  return fmt::format("{} {}", name_of(failure.stage), failure.cause ? name_of(*failure.cause) : "");
}

}  // namespace

RunJudge::RunJudge(const Json& options)
    : every_(options.at("every")),
      stops_(options.at("stop")),
      case_folder_(options.at("case").get<std::string>()),
      demands_(demands_in(options)),
      folder_(options.at("out").get<std::string>(), /*patience_seconds=*/2),
      result_(options.at("name"), options.at("command"), options.at("run")),
      finder_(demands_.accepted) {
  const std::optional<Json> earlier = folder_.read_result();
  if (earlier && watch_of(*earlier).at("run") == options.at("run")) result_.follow(*earlier);
  folder_.set_earlier_aside();
  if (!case_folder_.empty() && exists(case_folder_ / "repro.py")) {
    result_.add_notice(case_folder_.string() + " holds an earlier case, so no other is written");
    case_folder_.clear();
  }
  orders_["scratch"] = scratch_.path();
  keep_current();
}

void RunJudge::hear(const Json& message, const AskForRun& ask) {
  const std::string kind = message.at("kind");
  is_dirty_ = true;
  is_urgent_ |= kind != "step";
  if (kind == "step") hear_step(reading_from(message));
  if (kind == "repetition") hear_repetition(repetition_from(message));
  if (kind == "update") judge_update(message.at("trace").get<std::string>());
  if (kind == "judged")
    judge_step(message.at("trace").get<std::string>(), message.at("seconds"), ask);
  if (kind == "material") start_case();
  if (kind == "notice") result_.add_notice(message.at("text"));
}

Json RunJudge::orders() {
  const bool awaits_evidence = orders_.contains("repeat") || orders_.contains("material");
  const Incident* incident = result_.last_incident();
  if (!awaits_evidence && std::exchange(is_untold_, false) && incident != nullptr) {
    orders_["say"] = fmt::format("incident at step {}: {}", incident->step, message_of(*incident));
    orders_["stop"] = stops_;
  }
  return std::exchange(orders_, Json::object());
}

void RunJudge::hear_step(const StepReading& reading) {
  record_step(reading);
  step_ = reading.step;
  IncidentFinder::Alarm alarm = finder_.see(reading);
  if (Incident* last = result_.last_incident()) {
    if (!alarm.sequel.empty()) last->findings.push_back(alarm.sequel);
    if (alarm.has_recovered) explain_by_recovery(*last);
  }
  const bool is_finite = std::isfinite(reading.gradient);
  if (alarm.incident) {
    const bool moves_weights = is_finite && !reading.skipped;
    if (alarm.incident->step < step_ || moves_weights)
      update_to_judge_ = std::clamp(alarm.incident->step, step_ - 1, step_);
    add_incident(std::move(*alarm.incident));
  }
  if (update_to_judge_ && reading.last_update &&
      (*update_to_judge_ < step_ || reading.rates.empty())) {
    orders_["update"] = std::isfinite(*reading.last_update);
    update_to_judge_.reset();
  }
  awaits_control_ = ++steps_heard_ >= kControlStep && !control_ && !alarm.is_of_the_passes &&
                    is_finite && reading.gradient > 0;
  if (alarm.is_of_the_passes || awaits_control_) orders_["repeat"] = true;
  if (alarm.has_news && unplanned_steps_++ < kMostUnplannedSteps) {
    next_judged_ = 0;
    seconds_until_judged_ = 0;
  }
  orders_["judge"] = (is_finite || reading.skipped) && is_step_due();
}

// A step's line waits for its update, which the next reading tells.
void RunJudge::record_step(const StepReading& reading) {
  if (auto last = awaiting_update_.extract(reading.optimizer)) {
    last.mapped().update = reading.last_update;
    folder_.add_step(last.key(), last.mapped());
    if (last.key() == 0) result_.add_step(last.mapped());
  }
  if (reading.rates.empty()) return;  // the run has ended
  awaiting_update_[reading.optimizer] = {.step = reading.step,
                                         .loss = reading.loss,
                                         .rate = std::ranges::max(reading.rates),
                                         .gradient = reading.gradient,
                                         .tokens = reading.tokens};
}

bool RunJudge::is_step_due() const {
  return step_ + 1 >= next_judged_ && since_judged_.seconds() >= seconds_until_judged_;
}

void RunJudge::hear_repetition(const Repetition& repetition) {
  Incident* incident = open_incident();
  if (awaits_control_) control_ = repetition;
  if (awaits_control_ || incident == nullptr) return;
  explain_by_repetition(*incident, repetition, control_);
  if (!repetition.module || repetition.rank.value_or(0) != 0) return;
  Comparison failure = unusable(Stage::loss, "values", repetition.origin);
  failure.module = {*repetition.module};
  failure.cause = Cause::not_finite;
  want_case({step_, failure}, {});
}

void RunJudge::judge_update(const Path& trace) {
  const ScenarioResult judged = judge_trace(trace, {.required = {{Stage::update}}}, {});
  Incident* incident = open_incident();
  if (incident == nullptr) return;
  if (judged.first_divergence && judged.first_divergence->comparison.ratio() >= kNarrowFailure) {
    explain_by_failure(*incident, judged.first_divergence->step,
                       judged.first_divergence->comparison);
    want_case(*judged.first_divergence, {});
  } else if (judged.verdict() == "pass") {
    vouch_for(*incident, fmt::format("the update of step {} is computed rightly",
                                     judged.steps.back().summary.step));
  }
}

void RunJudge::judge_step(const Path& trace, double seconds, const AskForRun& ask) {
  ScenarioResult judged = judge_trace(trace, demands_, ask);
  const std::optional<Divergence>& failure = judged.first_divergence;
  const bool is_doubted = failure && failure->comparison.ratio() < kNarrowFailure &&
                          doubted_ != failure->comparison.stage;
  doubted_ = is_doubted ? std::optional(failure->comparison.stage) : std::nullopt;
  // At a warm-up's first rate, zero, no update can be decided.
  const bool tries_again = ++judged_steps_ == 1 && judged.verdict() == "incomplete";
  const bool is_planned = every_ == 0 && !is_doubted && !tries_again;
  next_judged_ = step_ + (is_doubted    ? 1
                          : every_ > 0  ? every_
                          : tries_again ? kStepsUntilSecondTry
                                        : kFewestStepsBetween);
  seconds_until_judged_ = is_planned ? seconds / kJudgingShare : 0;
  since_judged_ = {};
  orders_["judge"] = is_step_due();
  orders_["rest"] = is_planned;
  if (is_doubted) return;
  if (failure) blame(step_, judged);
  if (Incident* incident = open_incident(); incident != nullptr && judged.verdict() == "pass")
    vouch_for(*incident, fmt::format("step {} passes the whole check", step_));
  result_.add_judged(step_, std::move(judged));
}

void RunJudge::blame(int64_t step, const ScenarioResult& judged) {
  if (!judged.first_divergence) return;
  const Comparison& failure = judged.first_divergence->comparison;
  const bool is_told = open_incident() != nullptr && failure.cause == Cause::not_finite;
  if (is_told || !known_failures_.insert(kind_of_failure(failure)).second) return;
  if (open_incident() == nullptr) {
    const std::optional<int64_t> change = finder_.recent_change(step);
    const bool follows = change && step - *change <= kStepsOfEvidence && judged_steps_ > 1;
    add_incident({follows ? *change : step, Cause::wrong_computation});
  }
  if (Incident* incident = open_incident()) explain_by_failure(*incident, step, failure);
  want_case({step, failure}, judged.steps.back().comparisons);
}

void RunJudge::add_incident(Incident incident) {
  result_.add_incident(std::move(incident));
  noticed_at_ = step_;
  is_untold_ = is_urgent_ = true;
}

Incident* RunJudge::open_incident() {
  return step_ <= noticed_at_ + kStepsOfEvidence ? result_.last_incident() : nullptr;
}

void RunJudge::want_case(const Divergence& failure, Comparisons step) {
  if (case_folder_.empty()) return;
  failure_for_case_.emplace(failure, std::move(step));
  orders_["material"] = scratch_.path() / "material";
}

void RunJudge::start_case() {
  if (!failure_for_case_) return;
  case_.emplace(std::exchange(case_folder_, {}), scratch_.path() / "material",
                failure_for_case_->first, failure_for_case_->second, /*protects=*/false);
}

void RunJudge::keep_current() {
  if (const auto note = case_ ? case_->wait_for(0) : std::nullopt) {
    result_.add_notice(*note);
    case_.reset();
    std::filesystem::remove_all(scratch_.path() / "material");
    is_urgent_ = true;
  }
  if (!is_urgent_ && !(is_dirty_ && since_written_.seconds() > kSecondsOutOfDate)) return;
  folder_.write_result(result_.json());
  is_dirty_ = is_urgent_ = false;
  since_written_ = {};
}

void RunJudge::end(const std::string& reason) {
  if (!reason.empty())
    result_.add_notice(fmt::format("the watching ended at step {}: {}", step_, reason));
  while (reason.empty() && !awaiting_update_.empty())
    record_step({.optimizer = awaiting_update_.begin()->first});
  result_.end();
  folder_.write_result(result_.json());
}

void RunJudge::finish_case() {
  if (!case_) return;
  result_.add_notice(case_->finish());
  folder_.write_result(result_.json());
}

}  // namespace twinstep
