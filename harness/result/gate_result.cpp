#include "harness/result/gate_result.h"

#include "harness/result/or_null.h"
#include "harness/result/terminal.h"

#include <fmt/format.h>

namespace twinstep {
namespace {

constexpr double kResidentNoise = 0.05;  // a process's peak varies from run to run

Json field(const Json& scenario, const char* pointer) {
  return scenario.value(Json::json_pointer(pointer), Json());
}

Json most_of_any_rank(const Json& scenario, const char* pointer) {
  const Json ranks = field(scenario, pointer);
  return ranks.empty() ? Json() : *std::max_element(ranks.begin(), ranks.end());
}

Json closeness(const Json& scenario) {
  double closest = 0;
  for (const Json& step : field(scenario, "/steps")) {
    for (const Json& each : field(step, "/comparisons")) {
      if (!each.at("allowed").is_number() || each["allowed"] == 0) continue;
      closest = std::max(closest, each.value("error", 0.0) / each["allowed"].get<double>());
    }
  }
  return std::round(100 * closest) / 100;
}

std::string format_figure(const Json& figure) {
  if (figure.is_number_float()) return fmt::format("{:.2f}", figure.get<double>());
  return with_commas(figure.is_string() ? figure.get<std::string>() : to_text(figure));
}

Json script_json(const ScriptFigures& script) {
  return {{"command", script.command},
          {"ranks", script.ranks},
          {"step_seconds", script.step_seconds},
          {"tokens_per_second", or_null(script.tokens_per_second)},
          {"needed_flops_per_second", or_null(script.needed_flops_per_second)},
          {"utilisation", or_null(script.utilisation)},
          {"peak_resident_bytes", script.peak_resident_bytes},
          {"peak_gpu_bytes", or_null(script.peak_gpu_bytes)},
          {"phase_seconds", script.phase_seconds}};
}

std::vector<TimeChange> phase_changes(const GateResult& gate) {
  if (gate.scripts.size() != 2 || gate.answer == Answer::same) return {};
  return changes_of(gate.scripts[0].phase_seconds, gate.scripts[1].phase_seconds);
}

Json time_changes_json(const std::vector<TimeChange>& changes) {
  Json json = Json::array();
  for (const auto& [name, base, head] : changes)
    json.push_back({{"name", name}, {"base_seconds", base}, {"head_seconds", head}});
  return json;
}

}  // namespace

std::vector<Change> changes_between(const Json& base, const Json& head) {
  std::vector<Change> changes;
  const auto compare = [&](const char* name, const auto& read, double noise = 0) {
    const Json before = read(base);
    const Json after = read(head);
    if (before.is_null() || after.is_null() || before == after) return;
    if (noise > 0 && std::abs(after.get<double>() / before.get<double>() - 1) <= noise) return;
    changes.push_back({.name = name, .base = before, .head = after});
  };
  compare("needed FLOPs", [](const Json& each) { return field(each, "/flops/needed"); });
  compare("executed FLOPs", [](const Json& each) { return field(each, "/flops/executed"); });
  compare("state bytes of a rank",
          [](const Json& each) { return most_of_any_rank(each, "/memory/state_bytes_per_rank"); });
  compare(
      "peak resident bytes of a rank",
      [](const Json& each) {
        return most_of_any_rank(each, "/memory/peak_resident_bytes_per_rank");
      },
      kResidentNoise);
  compare("closest error/allowed", closeness);
  return changes;
}

Json gate_json(const GateResult& gate) {
  const bool bounded = std::isfinite(gate.ratio.high);
  Json json{{"answer", name_of(gate.answer)},
            {"time_ratio", gate.samples.empty() ? Json() : Json(gate.ratio.value)},
            {"low", bounded ? Json(gate.ratio.low) : Json()},
            {"high", bounded ? Json(gate.ratio.high) : Json()},
            {"max_slowdown", gate.max_slowdown},
            {"base_seconds", Json::array()},
            {"head_seconds", Json::array()},
            {"changes", Json::array()}};
  for (const PairedSample& sample : gate.samples) {
    json["base_seconds"].push_back(sample.base);
    json["head_seconds"].push_back(sample.head);
  }
  if (gate.scripts.size() == 2)
    json["scripts"] = {{"base", script_json(gate.scripts[0])},
                       {"head", script_json(gate.scripts[1])}};
  if (const auto phases = phase_changes(gate); !phases.empty()) {
    json["time_changes"] = {{"phases", time_changes_json(phases)},
                            {"modules", time_changes_json(gate.modules)}};
  }
  for (const Change& change : gate.changes.value_or(std::vector<Change>{})) {
    json["changes"].push_back(
        {{"name", change.name}, {"base", change.base}, {"head", change.head}});
  }
  return json;
}

std::string format_time_ratio(const GateResult& gate) {
  if (gate.samples.empty()) return "-";
  if (!std::isfinite(gate.ratio.high)) return fmt::format("{:.3f} [unknown]", gate.ratio.value);
  return fmt::format("{:.3f} [{:.3f}, {:.3f}]", gate.ratio.value, gate.ratio.low, gate.ratio.high);
}

std::string format_scripts(const std::vector<ScriptFigures>& scripts) {
  if (scripts.empty()) return "";
  Table rows;
  if (scripts.size() == 2) rows.push_back({"", "base", "head"});
  const auto add = [&](const char* name, const auto member, const auto& format) {
    std::vector<std::string> row{fmt::format("  {}", name)};
    for (const ScriptFigures& each : scripts) {
      const std::optional<double> value = each.*member;
      row.push_back(value ? format(*value) : "-");
    }
    if (row[1] != "-" || row.back() != "-") rows.push_back(row);
  };
  const auto bytes = [](double value) { return in_units(value, "B"); };
  const auto whole = [](double value) { return with_commas(std::llround(value)); };
  add("ranks", &ScriptFigures::ranks, whole);
  add("a step", &ScriptFigures::step_seconds, format_seconds);
  add("tokens/s", &ScriptFigures::tokens_per_second, whole);
  add("needed FLOP/s", &ScriptFigures::needed_flops_per_second,
      [](double value) { return in_units(value, "FLOP/s"); });
  add("utilisation", &ScriptFigures::utilisation,
      [](double value) { return fmt::format("{:.3g}%", 100 * value); });
  add("peak memory of a rank", &ScriptFigures::peak_resident_bytes, bytes);
  add("peak GPU memory of a rank", &ScriptFigures::peak_gpu_bytes, bytes);
  return format_table(rows, {1, 2});
}

std::string format_time_changes(const GateResult& gate) {
  Table rows;
  const auto add = [&](const char* heading, const std::vector<TimeChange>& changes) {
    if (!changes.empty()) rows.push_back({heading, "base", "head", "change"});
    for (const TimeChange& each : changes) {
      rows.push_back({"    " + printable(each.name), format_seconds(each.base),
                      format_seconds(each.head),
                      (each.added() < 0 ? "-" : "+") + format_seconds(std::abs(each.added()))});
    }
  };
  add("  a step's time, by phase", phase_changes(gate));
  add("  by module, without those inside it", gate.modules);
  return rows.empty() ? "" : format_table(rows, {1, 2, 3});
}

std::string format_changes(const std::vector<Change>& changes) {
  if (changes.empty()) return "  FLOPs, memory and closeness to the allowance are as in base\n";
  std::string text;
  for (const Change& change : changes) {
    text += fmt::format("  {}: {} in base, {} in head\n", change.name, format_figure(change.base),
                        format_figure(change.head));
  }
  return text;
}

}  // namespace twinstep
