#include "harness/result/benchmark.h"

#include "harness/result/terminal.h"

#include <fmt/format.h>

#include <algorithm>

namespace twinstep {
namespace {

using Table = std::vector<std::vector<std::string>>;

Json speedup_json(const Speedup& speedup) {
  return {{"speedup", speedup.value}, {"low", speedup.low}, {"high", speedup.high}};
}

Json entry_json(const BenchEntry& entry, double ceiling) {
  const Lap total = total_of(entry.laps);
  Json json{{"name", entry.name}, {"kind", name_of(entry.kind)}, {"set", entry.overrides}};
  if (entry.against_reference) json.update(speedup_json(*entry.against_reference));
  if (entry.against_scenario) json["against_scenario"] = speedup_json(*entry.against_scenario);
  json["tokens_per_second"] = total.tokens / total.seconds;
  json["needed_flops_per_second"] = total.flops / total.seconds;
  json["ceiling_fraction"] = total.flops / total.seconds / ceiling;
  if (entry.peak_resident_bytes) json["peak_resident_bytes"] = *entry.peak_resident_bytes;
  for (const Lap& lap : entry.laps) json["seconds"].push_back(lap.seconds);
  for (const std::optional<double>& loss : entry.losses) {
    json["losses"].push_back(loss ? number_to_json(*loss) : Json());
  }
  if (!entry.about.is_null()) json["about"] = entry.about;
  return json;
}

Json shares_json(const TimeShares& shares) {
  Json json = Json::object();
  for (const auto& [name, seconds] : shares) json[name] = seconds;
  return json;
}

std::string format_entries(const Benchmark& benchmark) {
  // The ladder stands against the reference if there is one, and all else against the scenario.
  const bool reference = benchmark.entries.front().kind == EntryKind::reference;
  const auto against_scenario = [&](const BenchEntry& entry) {
    return entry.against_scenario && (!reference || entry.kind > EntryKind::ladder)
               ? format_speedup(*entry.against_scenario)
               : "";
  };
  Table rows{{"trainer", "step", "tokens/s", "of ceiling", "peak memory", "first loss"}};
  if (reference) rows[0].emplace_back("speed-up [95%]");
  if (!std::ranges::all_of(benchmark.entries, &std::string::empty, against_scenario)) {
    rows[0].emplace_back("speed / the scenario's");
  }
  for (const BenchEntry& entry : benchmark.entries) {
    const Lap total = total_of(entry.laps);
    const std::optional<double>& loss = entry.losses.at(0);
    const std::optional<int64_t>& bytes = entry.peak_resident_bytes;
    rows.push_back({entry.name,
                    format_seconds(total.seconds / static_cast<double>(entry.laps.size())),
                    with_commas(std::llround(total.tokens / total.seconds)),
                    fmt::format("{:.2f}", total.flops / total.seconds / benchmark.matmul_ceiling),
                    bytes ? in_units(static_cast<double>(*bytes), "B") : "-",
                    loss ? fmt::format("{:.4f}", *loss) : "-"});
    if (reference) {
      rows.back().push_back(entry.against_reference ? format_speedup(*entry.against_reference)
                                                    : "");
    }
    rows.back().push_back(against_scenario(entry));
  }
  return format_table(rows, {1, 2, 3, 4, 5});
}

// Side by side.
std::string format_shares(const TimeShares& phases, const TimeShares& operations) {
  double step = 0;
  for (const auto& [name, seconds] : phases) step += seconds;
  Table rows{{"phase", "time", "share", "  operation", "time", "share"}};
  for (size_t i = 0; i < std::max(phases.size(), operations.size()); ++i) {
    std::vector<std::string>& row = rows.emplace_back();
    for (const TimeShares* shares : {&phases, &operations}) {
      if (i >= shares->size()) {
        row.resize(row.size() + 3);
        continue;
      }
      const auto& [name, seconds] = (*shares)[i];
      row.insert(row.end(), {row.empty() ? name : "  " + name, format_seconds(seconds),
                             fmt::format("{:.1f}%", 100 * seconds / step)});
    }
  }
  return format_table(rows, {1, 2, 4, 5});
}

}  // namespace

Json benchmark_json(const Benchmark& benchmark) {
  Json json{{"ceilings",
             {{"matmul_flops_per_second", benchmark.matmul_ceiling},
              {"memory_bytes_per_second", benchmark.memory_ceiling}}},
            {"phase_seconds", shares_json(benchmark.phases)},
            {"operation_seconds", shares_json(benchmark.operations)}};
  for (const BenchEntry& entry : benchmark.entries) {
    json["trainers"].push_back(entry_json(entry, benchmark.matmul_ceiling));
  }
  return json;
}

std::string format_benchmark(const Benchmark& benchmark) {
  return fmt::format("{} rounds; ceilings: matrix product {}, memory {}\n\n{}\n{}",
                     benchmark.entries.at(0).laps.size(),
                     in_units(benchmark.matmul_ceiling, "FLOP/s"),
                     in_units(benchmark.memory_ceiling, "B/s"), format_entries(benchmark),
                     format_shares(benchmark.phases, benchmark.operations));
}

}  // namespace twinstep
