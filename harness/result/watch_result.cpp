#include "harness/result/watch_result.h"

#include "harness/result/or_null.h"
#include "harness/result/result_json.h"
#include "harness/result/summary.h"
#include "harness/result/terminal.h"

#include <fmt/ranges.h>

#include <cmath>

namespace twinstep {
namespace {

constexpr size_t kMostPoints = 1000;
constexpr size_t kMostListed = 100;  // incidents, judged steps, warnings or notices

std::optional<double> larger(std::optional<double> one, std::optional<double> other) {
  return !one || (other && (std::isnan(*other) || *other > *one)) ? other : one;
}

RunPoint joined(const RunPoint& one, const RunPoint& other) {
  return {one.step,
          larger(one.loss, other.loss),
          std::max(one.rate, other.rate),
          larger(one.gradient, other.gradient).value_or(0),
          larger(one.update, other.update),
          std::max(one.tokens, other.tokens)};
}

Json short_number(std::optional<double> value) {
  return value ? number_to_json(std::strtod(fmt::format("{:.5g}", *value).c_str(), nullptr))
               : Json();
}

Json incident_json(const Incident& incident) {
  return {{"step", incident.step},
          {"cause", name_of(incident.cause)},
          {"message", message_of(incident)},
          {"module", or_null(incident.module)},
          {"example", or_null(incident.example)},
          {"where", incident.site.empty() ? Json() : Json(incident.site)},
          {"computed_rightly", or_null(incident.computed_rightly)}};
}

template <typename Item>
void add_once(std::vector<Item>& items, const Item& item) {
  if (items.size() < kMostListed && std::ranges::count(items, item) == 0) items.push_back(item);
}

}  // namespace

void RunHistory::add(const RunPoint& point) {
  if (!points_.empty() && steps_in_last_ < steps_per_point_) {
    points_.back() = joined(points_.back(), point);
    ++steps_in_last_;
    return;
  }
  if (points_.size() == kMostPoints) {
    for (size_t i = 0; i < kMostPoints / 2; ++i)
      points_[i] = joined(points_[2 * i], points_[2 * i + 1]);
    points_.resize(kMostPoints / 2);
    steps_per_point_ *= 2;
  }
  points_.push_back(point);
  steps_in_last_ = 1;
}

Json RunHistory::json() const {
  Json json{{"steps_per_point", steps_per_point_}};
  for (const RunPoint& each : points_) {
    json["step"].push_back(each.step);
    json["loss"].push_back(short_number(each.loss));
    json["rate"].push_back(short_number(each.rate));
    json["gradient"].push_back(short_number(each.gradient));
    json["update"].push_back(short_number(each.update));
    json["tokens"].push_back(each.tokens);
  }
  return json;
}

WatchResult::WatchResult(std::string name, std::string command, std::string run)
    : name_(std::move(name)), command_(std::move(command)), run_(std::move(run)) {}

void WatchResult::add_step(const RunPoint& point) {
  ++steps_;
  last_step_ = point.step;
  history_.add(point);
}

void WatchResult::add_incident(Incident incident) {
  if (std::cmp_less_equal(++incident_count_, kMostListed))
    incidents_.push_back(std::move(incident));
}

Incident* WatchResult::last_incident() {
  const bool is_kept = !incidents_.empty() && std::cmp_less_equal(incident_count_, kMostListed);
  return is_kept ? &incidents_.back() : nullptr;
}

void WatchResult::add_judged(int64_t step, ScenarioResult judged) {
  if (judged_.size() == kMostListed) judged_.erase(judged_.begin());
  judged_.emplace_back(step, judged.verdict());
  ++verdict_counts_[judged.verdict()];
  // One step cannot show that a tensor never moves, so that counts once two in a row have said it.
  const auto& earlier = shown_.assurance.warnings;
  for (const Warning& each : judged.assurance.warnings) {
    if (each.cause != Cause::not_trained || std::ranges::count(earlier, each) > 0)
      add_once(warnings_, each);
  }
  for (const std::string& notice : judged.notices) add_notice(notice);
  for (StepResult& each : judged.steps) each.summary.step = step;
  if (judged.first_divergence) judged.first_divergence->step = step;
  const bool is_worse = shown_.verdict() == "pass" && judged.verdict() == "incomplete";
  if (shown_.steps.empty() || (!shown_.first_divergence && !is_worse)) shown_ = std::move(judged);
}

void WatchResult::add_notice(const std::string& notice) { add_once(notices_, notice); }

void WatchResult::follow(const Json& earlier) {
  earlier_incidents_ = earlier.at("incidents");
  incident_count_ = std::ssize(earlier_incidents_);
}

ScenarioResult WatchResult::scenario() const {
  ScenarioResult result = shown_;
  result.name = name_;
  result.command = command_;
  result.notices = notices_;
  result.assurance.warnings = warnings_;
  result.exit_code = incident_count_ > 0                ? ExitCode::disagreement
                     : verdict_counts_.contains("pass") ? ExitCode::ok
                                                        : ExitCode::incomplete;
  if (result.exit_code != ExitCode::incomplete) result.reason.clear();
  if (result.exit_code == ExitCode::incomplete && result.reason.empty())
    result.reason =
        steps_ == 0 ? "no torch.optim.Optimizer was seen to step" : "no step was judged";
  return result;
}

Json WatchResult::json() const {
  const ScenarioResult result = scenario();
  Json incidents = earlier_incidents_;
  for (const Incident& each : incidents_) incidents.push_back(incident_json(each));
  Json judged = Json::array();
  int64_t judged_count = 0;
  for (const auto& [step, verdict] : judged_)
    judged.push_back({{"step", step}, {"verdict", verdict}});
  for (const auto& [verdict, count] : verdict_counts_) judged_count += count;

  std::string summary =
      fmt::format("watched {} steps and judged {}, with {} incident{}", with_commas(steps_),
                  judged_count, incident_count_ == 0 ? "no" : std::to_string(incident_count_),
                  incident_count_ > 1 ? "s" : "");
  // Beside an incident, a step that passed is no news.
  const bool is_telling = incident_count_ == 0 || result.first_divergence;
  if (const std::string compared = format_summary({result}); is_telling && !compared.empty())
    summary += fmt::format("; at step {}, {}", result.steps.back().summary.step, compared);
  Json json = result_json({result});
  json.update({{"summary", summary}, {"command", command_}, {"incidents", incidents}});
  json["scenarios"][0]["incidents"] = incidents;
  json["scenarios"][0]["watch"] = {{"run", run_},      {"ended", has_ended_},
                                   {"steps", steps_},  {"last_step", last_step_},
                                   {"judged", judged}, {"history", history_.json()}};
  return json;
}

std::string message_of(const Incident& incident) {
  return fmt::format("{}", fmt::join(incident.findings, "; "));
}

std::string format_watch(const Json& result) {
  const auto text_at = [](const Json& table, const char* key) {
    return table.at(key).is_string() ? table.at(key).get<std::string>() : "";
  };
  const Json& scenario = result.at("scenarios").at(0);
  std::string text =
      fmt::format("{}: {}\n", text_at(result, "verdict"), text_at(result, "summary"));
  for (const Json& each : result.at("incidents")) {
    text += fmt::format("  step {} [{}]: {}\n", each.at("step").get<int64_t>(),
                        text_at(each, "cause"), text_at(each, "message"));
    if (!text_at(each, "where").empty()) text += "    where: " + text_at(each, "where") + "\n";
  }
  for (const Json& each : scenario.at("warnings")) {
    const std::string tensor = text_at(each, "tensor");
    text += fmt::format("  warning: {}{}{}\n", tensor, tensor.empty() ? "" : ": ",
                        text_at(each, "message"));
  }
  for (const Json& each : scenario.at("notices"))
    text += fmt::format("  note: {}\n", each.get<std::string>());
  const std::string reason = text_at(scenario, "reason");
  return reason.empty() ? text : text + "  " + reason + "\n";
}

}  // namespace twinstep
