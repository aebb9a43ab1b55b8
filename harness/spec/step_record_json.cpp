#include "harness/spec/step_record_json.h"

#include <algorithm>

namespace twinstep {

void to_json(Json& json, const Document& document) {
  json = Json::array({document.input_ids, document.labels, document.advantage,
                      document.old_log_probs, document.clipped});
}

void from_json(const Json& json, Document& document) {
  document = {json.at(0), json.at(1), json.at(2), json.at(3), json.at(4)};
}

void to_json(Json& json, const Flops& flops) {
  for (const auto& [name, count] : kFlopConventions) json[name] = (flops.*count).decimal();
}

void from_json(const Json& json, Flops& flops) {
  for (const auto& [name, count] : kFlopConventions) {
    flops.*count = FlopCount::parse(json.at(name).get<std::string>());
  }
}

void to_json(Json& json, const Progress& progress) {
  json = {{"steps", progress.steps},           {"updates", progress.updates},
          {"documents", progress.documents},   {"tokens", progress.tokens},
          {"targets", progress.targets},       {"flops", progress.flops},
          {"loss_scale", progress.loss_scale}, {"steps_at_scale", progress.steps_at_scale}};
}

void from_json(const Json& json, Progress& progress) {
  json.at("steps").get_to(progress.steps);
  json.at("updates").get_to(progress.updates);
  json.at("documents").get_to(progress.documents);
  json.at("tokens").get_to(progress.tokens);
  json.at("targets").get_to(progress.targets);
  json.at("flops").get_to(progress.flops);
  json.at("loss_scale").get_to(progress.loss_scale);
  json.at("steps_at_scale").get_to(progress.steps_at_scale);
}

void to_json(Json& json, const StepSummary& summary) {
  json = {{"step", summary.step}, {"lr", summary.lr}};
  if (summary.outcome) json["outcome"] = name_of(*summary.outcome);
  if (summary.loss) json["loss"] = number_to_json(*summary.loss);
  if (summary.grad_norm) json["grad_norm"] = number_to_json(*summary.grad_norm);
  if (summary.progress) json["totals"] = *summary.progress;
}

void from_json(const Json& json, StepSummary& summary) {
  json.at("step").get_to(summary.step);
  json.at("lr").get_to(summary.lr);
  if (json.contains("outcome")) {
    const auto outcomes = names_of(Outcome{});
    const auto* found = std::ranges::find(outcomes, json["outcome"].get<std::string>());
    summary.outcome = static_cast<Outcome>(found - outcomes.begin());
  }
  if (json.contains("loss")) summary.loss = number_from_json(json["loss"]);
  if (json.contains("grad_norm")) summary.grad_norm = number_from_json(json["grad_norm"]);
  if (json.contains("totals")) summary.progress = json["totals"].get<Progress>();
}

}  // namespace twinstep
