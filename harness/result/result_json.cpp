#include "harness/result/result_json.h"

#include "harness/result/advice.h"
#include "harness/result/provenance.h"
#include "harness/result/summary.h"
#include "harness/spec/step_record_json.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace twinstep {
namespace {

constexpr const char* kFormat = "twinstep-result/1";

// So that `error > allowed` holds in every reader, also where the error is NaN or infinite.
double finite_or_largest(double value) {
  return std::isfinite(value) ? value : std::numeric_limits<double>::max();
}

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json cause_json(std::optional<Cause> cause) { return cause ? Json(name_of(*cause)) : Json(); }

Json comparison_json(const Comparison& comparison) {
  Json json{{"stage", name_of(comparison.stage)}, {"tensor", text_or_null(comparison.tensor)},
            {"quantity", comparison.quantity},    {"error", finite_or_largest(comparison.error)},
            {"allowed", comparison.allowed},      {"size", comparison.size}};
  if (const auto& module = comparison.module)
    json.update({{"module", module->name}, {"direction", name_of(module->direction)}});
  return json;
}

Json step_json(const StepResult& step) {
  Json json = step.summary;
  for (const Comparison& comparison : step.comparisons) {
    json["comparisons"].push_back(comparison_json(comparison));
  }
  return json;
}

Json speed_json(const Speed& speed) {
  Json json;
  if (speed.speedup) {
    json = {{"speedup", speed.speedup->value},
            {"low", speed.speedup->low},
            {"high", speed.speedup->high}};
    json["reference_threads"] = speed.reference_threads;
  }
  json["tokens_per_second"] = speed.tokens_per_second;
  json["needed_flops_per_second"] = speed.needed_flops_per_second;
  if (speed.ceiling_flops_per_second) {
    json["ceiling_fraction"] = speed.needed_flops_per_second / *speed.ceiling_flops_per_second;
    if (speed.executed_flops_per_second)
      json["executed_ceiling_fraction"] =
          *speed.executed_flops_per_second / *speed.ceiling_flops_per_second;
    json["ceiling_flops_per_second"] = *speed.ceiling_flops_per_second;
  }
  if (!speed.phases.empty()) json["phase_seconds"] = shares_json(speed.phases);
  for (const TimedPair& pair : speed.samples) {
    json["samples"]["reference_seconds"].push_back(pair.reference);
    json["samples"]["optimized_seconds"].push_back(pair.optimized);
  }
  return json;
}

Json packs_json(const PackFill& packs) {
  const double tokens = std::accumulate(packs.tokens.begin(), packs.tokens.end(), 0.0);
  return {{"capacity", packs.capacity},
          {"fill", tokens / static_cast<double>(packs.capacity * std::ssize(packs.tokens))},
          {"tokens", packs.tokens},
          {"padding", packs.padding}};
}

void add_execution(Json& json, const Execution& execution) {
  for (const RankMemory& rank : execution.ranks) {
    Json& memory = json["memory"];
    memory["state_bytes_per_rank"].push_back(rank.device_state_bytes + rank.host_state_bytes);
    memory["device_state_bytes_per_rank"].push_back(rank.device_state_bytes);
    memory["host_state_bytes_per_rank"].push_back(rank.host_state_bytes);
    memory["peak_resident_bytes_per_rank"].push_back(rank.peak_resident_bytes);
    if (rank.peak_gpu_bytes) memory["peak_gpu_bytes_per_rank"].push_back(*rank.peak_gpu_bytes);
  }
  json["execution"] = {{"device", execution.device},
                       {"matmul", execution.matmul},
                       {"collectives", execution.transport},
                       {"offload_copies", text_or_null(execution.offload_copies)},
                       {"threads_per_rank", execution.threads_per_rank}};
}

void add_totals(Json& json, const Progress& totals) {
  json["counts"] = {{"steps", totals.steps},
                    {"updates", totals.updates},
                    {"documents", totals.documents},
                    {"tokens", totals.tokens},
                    {"targets", totals.targets}};
  json["flops"] = Json::object();
  for (const auto& [name, count] : kFlopConventions) {
    // The judge of a trace counts `needed` alone.
    if (totals.flops.*count != 0) json["flops"][name] = (totals.flops.*count).decimal();
  }
}

void add_assurance(Json& json, const Assurance& assurance) {
  json["warnings"] = Json::array();
  for (const auto& [tensor, message, cause] : assurance.warnings) {
    json["warnings"].push_back(
        {{"tensor", text_or_null(tensor)}, {"message", message}, {"cause", cause_json(cause)}});
  }
  const auto& [model, objective, optimizer] = assurance.oracles;
  json["oracle"] = {{"model", name_of(model)},
                    {"objective", name_of(objective)},
                    {"optimizer", name_of(optimizer)}};
  for (const Stage stage : training_stages()) {
    const auto found = assurance.resolution.find(stage);
    json["resolution"][name_of(stage)] =
        found == assurance.resolution.end() ? Json() : Json(found->second);
  }
  if (assurance.factor_resolution) json["resolution"]["factor"] = *assurance.factor_resolution;
  json["modules_checked"] = assurance.modules;
  if (const auto& sampled = assurance.sampled) {
    json["sampled"] = {{"tokens", sampled->tokens},
                       {"row_tokens", sampled->rows},
                       {"document_tokens", sampled->document},
                       {"elements", sampled->elements},
                       {"update_elements", sampled->updated}};
  }
  json["why_not_checked"] = Json::object();
  for (const auto& [stage, reason] : assurance.reasons)
    json["why_not_checked"][name_of(stage)] = reason;
}

Json scenario_json(const ScenarioResult& result) {
  Json json{{"name", result.name},
            {"verdict", result.verdict()},
            {"first_divergence", result.first_divergence ? Json(*result.first_divergence) : Json()},
            {"not_checked", result.assurance.not_checked},
            {"reason", text_or_null(result.reason)},
            {"notices", result.notices},
            {"setup", result.setup},
            {"command", result.command}};
  add_assurance(json, result.assurance);
  if (!result.tested.empty()) json["tested"] = result.tested;
  if (result.totals) add_totals(json, *result.totals);
  const std::optional<double> loss = result.final_loss();
  json["final_loss"] = loss ? Json(*loss) : Json();
  if (!result.weights_sha256.empty()) json["weights_sha256"] = result.weights_sha256;
  if (result.execution) add_execution(json, *result.execution);
  for (const double bytes : result.predicted_state_bytes) {
    json["memory"]["predicted_state_bytes_by_stage"].push_back(std::llround(bytes));
  }
  if (result.packs) json["packs"] = packs_json(*result.packs);
  if (result.gate) json["gate"] = gate_json(*result.gate);
  if (result.speed) json["speed"] = speed_json(*result.speed);
  if (result.benchmark) json["bench"] = benchmark_json(*result.benchmark);
  if (result.script_bench) json.update(script_bench_json(*result.script_bench));
  if (result.data) json["data"] = *result.data;
  for (const std::optional<double>& each : result.reference_losses) {
    json["reference"]["losses"].push_back(each ? number_to_json(*each) : Json());
  }
  if (result.drift) json["reference"]["drift"] = number_to_json(*result.drift);
  json.update(result.extra);
  json["scenario"] = result.resolved;
  json["steps"] = Json::array();
  for (const StepResult& step : result.steps) json["steps"].push_back(step_json(step));
  return json;
}

}  // namespace

void to_json(Json& json, const Divergence& divergence) {
  json = {{"step", divergence.step}};
  json.update(comparison_json(divergence.comparison));
  for (const char* key : {"module", "direction"}) json.emplace(key, Json());
  json["tokens"] = text_or_null(divergence.comparison.tokens);
  json["cause"] = cause_json(divergence.comparison.cause);
  json["where"] = text_or_null(divergence.comparison.site);
  json["hint"] = text_or_null(divergence.comparison.hint);
  json["next"] = text_or_null(what_to_try_next(divergence.comparison));
}

void to_json(Json& json, const DataReport& report) {
  json = {{"records", report.records},
          {"documents", report.documents},
          {"tokens", report.tokens},
          {"overlong_records", report.overlong_records},
          {"dropped_tokens", report.dropped_tokens},
          {"dropped_targets", report.dropped_targets}};
  if (report.targets) json["targets"] = *report.targets;
}

Json result_json(const std::vector<ScenarioResult>& results) {
  const ScenarioResult overall{.exit_code = exit_code_of(results),
                               .skipped = std::ranges::all_of(results, &ScenarioResult::skipped)};
  Json json{{"format", kFormat},
            {"verdict", overall.verdict()},
            {"summary", text_or_null(format_summary(results))},
            {"scenarios", Json::array()}};
  for (const ScenarioResult& result : results) json["scenarios"].push_back(scenario_json(result));
  json.update(provenance_json());
  return json;
}

Json error_json(const std::string& message) {
  Json json{
      {"format", kFormat}, {"verdict", "error"}, {"reason", message}, {"scenarios", Json::array()}};
  json.update(provenance_json());
  return json;
}

}  // namespace twinstep
