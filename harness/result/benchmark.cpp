#include "harness/result/benchmark.h"

#include "harness/result/terminal.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace twinstep {
namespace {

constexpr double kSameLoss = 0.01;  // far above any precision's rounding

Json speedup_json(const Speedup& speedup) {
  return {{"speedup", speedup.value}, {"low", speedup.low}, {"high", speedup.high}};
}

std::optional<double> executed_fraction(const BenchEntry& entry) {
  if (entry.kind == EntryKind::reference || entry.kind == EntryKind::peer) return std::nullopt;
  const StepTime total = total_of(entry.times);
  return total.executed / total.seconds / entry.ceiling;
}

Json entry_json(const BenchEntry& entry) {
  const StepTime total = total_of(entry.times);
  Json json{{"name", entry.name}, {"kind", name_of(entry.kind)}, {"set", entry.overrides}};
  if (entry.against_reference) json.update(speedup_json(*entry.against_reference));
  if (entry.against_scenario) json["against_scenario"] = speedup_json(*entry.against_scenario);
  json["tokens_per_second"] = total.tokens / total.seconds;
  json["needed_flops_per_second"] = total.flops / total.seconds;
  json["ceiling_fraction"] = total.flops / total.seconds / entry.ceiling;
  if (const auto fraction = executed_fraction(entry)) json["executed_ceiling_fraction"] = *fraction;
  if (entry.peak_resident_bytes) json["peak_resident_bytes"] = *entry.peak_resident_bytes;
  for (const StepTime& time : entry.times) json["seconds"].push_back(time.seconds);
  for (const std::optional<double>& loss : entry.losses) {
    json["losses"].push_back(loss ? number_to_json(*loss) : Json());
  }
  if (!entry.about.is_null()) json["about"] = entry.about;
  return json;
}

std::string format_entries(const Benchmark& benchmark) {
  // Rungs are compared with the reference if there is one, and all else with the scenario.
  const bool reference = benchmark.entries.front().kind == EntryKind::reference;
  const auto against_scenario = [&](const BenchEntry& entry) {
    return entry.against_scenario && (!reference || entry.kind > EntryKind::ladder)
               ? format_speedup(*entry.against_scenario)
               : "";
  };
  Table rows{
      {"trainer", "step", "tokens/s", "of ceiling", "executed", "host memory", "first loss"}};
  if (reference) rows[0].emplace_back("speed-up [95%]");
  if (!std::ranges::all_of(benchmark.entries, &std::string::empty, against_scenario)) {
    rows[0].emplace_back("speed / the scenario's");
  }
  for (const BenchEntry& entry : benchmark.entries) {
    const StepTime total = total_of(entry.times);
    const std::optional<double>& loss = entry.losses.at(0);
    const std::optional<int64_t>& bytes = entry.peak_resident_bytes;
    const std::optional<double> executed = executed_fraction(entry);
    rows.push_back({entry.name,
                    format_seconds(total.seconds / static_cast<double>(entry.times.size())),
                    with_commas(std::llround(total.tokens / total.seconds)),
                    fmt::format("{:.2f}", total.flops / total.seconds / entry.ceiling),
                    executed ? fmt::format("{:.2f}", *executed) : "-",
                    bytes ? in_units(static_cast<double>(*bytes), "B") : "-",
                    loss ? fmt::format("{:.4f}", *loss) : "-"});
    if (reference) {
      rows.back().push_back(entry.against_reference ? format_speedup(*entry.against_reference)
                                                    : "");
    }
    rows.back().push_back(against_scenario(entry));
  }
  return format_table(rows, {1, 2, 3, 4, 5, 6});
}

// The two lists as one table, side by side.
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

std::vector<std::string> caveats_of(const BenchEntry& entry, const BenchEntry& own) {
  std::vector<std::string> caveats;
  const auto say = [&](const std::string& text) { caveats.push_back(entry.name + ": " + text); };
  const auto diverged = [](const BenchEntry& each) {
    return std::ranges::any_of(each.losses,
                               [](auto loss) { return loss && !std::isfinite(*loss); });
  };
  // A caveat that an entry shares with the scenario is given once, for the scenario.
  const bool is_own = &entry == &own;
  if (is_own ? entry.updates < std::ssize(entry.losses) : entry.updates != own.updates) {
    say(fmt::format("{} of {} steps were skipped, and so timed without the optimizer",
                    std::ssize(entry.losses) - entry.updates, entry.losses.size()));
  }
  if (diverged(entry) && (is_own || !diverged(own))) say("a loss was not finite");

  const double loss = entry.losses.at(0).value_or(0);
  const double own_loss = own.losses.at(0).value_or(0);
  if (entry.kind == EntryKind::peer && std::abs(loss - own_loss) > kSameLoss * own_loss) {
    say(fmt::format(
        "its first loss is {:.4f}, not {:.4f}, so it does other work than it is credited with",
        loss, own_loss));
  }
  if (total_of(entry.times).flops != total_of(own.times).flops) {
    say("its steps are of another size, so its ratios are of time per needed FLOP");
  }
  return caveats;
}

Json shares_json(const TimeShares& shares) {
  Json json = Json::object();
  for (const auto& [name, seconds] : shares) json[name] = seconds;
  return json;
}

Json benchmark_json(const Benchmark& benchmark) {
  Json json{{"ceilings",
             {{"matmul_flops_per_second", benchmark.matmul_ceiling},
              {"memory_bytes_per_second", benchmark.memory_ceiling}}},
            {"phase_seconds", shares_json(benchmark.phases)},
            {"operation_seconds", shares_json(benchmark.operations)}};
  for (const BenchEntry& entry : benchmark.entries) {
    json["trainers"].push_back(entry_json(entry));
  }
  return json;
}

std::string format_benchmark(const Benchmark& benchmark) {
  return fmt::format("{} rounds; ceilings: matrix product {}, memory {}\n\n{}\n{}",
                     benchmark.entries.at(0).times.size(),
                     in_units(benchmark.matmul_ceiling, "FLOP/s"),
                     in_units(benchmark.memory_ceiling, "B/s"), format_entries(benchmark),
                     format_shares(benchmark.phases, benchmark.operations));
}

}  // namespace twinstep
