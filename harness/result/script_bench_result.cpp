#include "harness/result/script_bench_result.h"

#include "harness/result/or_null.h"
#include "harness/result/terminal.h"

#include <fmt/format.h>

namespace twinstep {
namespace {

constexpr double kLeastShown = 0.005;
constexpr std::array kPhases{"data", "forward", "backward", "communication", "update"};

double seconds_in(const ScriptBench& bench, const std::string& phase) {
  const auto found = bench.figures.phase_seconds.find(phase);
  return found == bench.figures.phase_seconds.end() ? 0 : found->second;
}

std::optional<double> padding_in(const ScriptWork& work) {
  if (work.slots == 0) return std::nullopt;
  return 1 - static_cast<double>(work.tokens) / static_cast<double>(work.slots);
}

std::string percent(double share) { return fmt::format("{:.1f}%", 100 * share); }

}  // namespace

ScriptWork& ScriptWork::operator+=(const ScriptWork& other) {
  needed += other.needed;
  executed += other.executed;
  recomputed += other.recomputed;
  packed += other.packed;
  flattened += other.flattened;
  documents += other.documents;
  tokens += other.tokens;
  targets += other.targets;
  slots += other.slots;
  shared_tokens += other.shared_tokens;
  uncounted.insert(other.uncounted.begin(), other.uncounted.end());
  return *this;
}

std::vector<Saving> savings_in(const ScriptBench& bench) {
  if (!bench.work || bench.work->executed == 0) return {};
  const ScriptWork& work = *bench.work;
  const double executed = work.executed.approximate();
  const double left = work.packed.approximate() / executed;
  const double shared = static_cast<double>(work.shared_tokens) /
                        static_cast<double>(std::max<int64_t>(work.tokens, 1));
  const double passes =
      (seconds_in(bench, "forward") + seconds_in(bench, "backward")) / bench.figures.step_seconds;
  std::vector<Saving> savings{{"padding", 1 - left},
                              {"flattening", 1 - work.flattened.approximate() / executed},
                              {"recomputation", work.recomputed.approximate() / executed},
                              {"shared_prefixes", left * shared}};
  for (Saving& each : savings) each.gain = 1 / (1 - passes * each.share);
  return savings;
}

Json script_bench_json(const ScriptBench& bench) {
  const ScriptFigures& figures = bench.figures;
  Json speed{{"tokens_per_second", or_null(figures.tokens_per_second)},
             {"needed_flops_per_second", or_null(figures.needed_flops_per_second)},
             {"utilisation", or_null(figures.utilisation)},
             {"step_seconds", figures.step_seconds},
             {"samples", {{"step_seconds", bench.step_seconds}}}};
  if (bench.rate)
    speed["rate"] = {
        {"value", bench.rate->value}, {"low", bench.rate->low}, {"high", bench.rate->high}};
  for (const char* phase : kPhases) speed["phase_seconds"][phase] = seconds_in(bench, phase);
  Json json{{"ranks", figures.ranks},
            {"speed", speed},
            {"memory",
             {{"peak_resident_bytes", figures.peak_resident_bytes},
              {"peak_gpu_bytes", or_null(figures.peak_gpu_bytes)}}},
            {"padding", Json()}};
  if (!bench.work) return json;
  const ScriptWork& work = *bench.work;
  json["padding"] = or_null(padding_in(work));
  json["counts"] = {{"steps", bench.counted_steps},
                    {"documents", work.documents},
                    {"tokens", work.tokens},
                    {"targets", work.targets},
                    {"shared_tokens", work.shared_tokens}};
  json["flops"] = {{"needed", work.needed.decimal()}, {"executed", work.executed.decimal()}};
  for (const auto& [name, share, gain] : savings_in(bench))
    json["savings"][name] = {{"share", share}, {"gain", gain}};
  return json;
}

std::string format_script_bench(const ScriptBench& bench) {
  Table phases{{"  phase", "a step", "share"}};
  for (const char* phase : kPhases) {
    const double seconds = seconds_in(bench, phase);
    phases.push_back({fmt::format("  {}", phase), seconds > 0 ? format_seconds(seconds) : "-",
                      percent(seconds / bench.figures.step_seconds)});
  }
  std::string text = format_scripts({bench.figures}) + "\n" + format_table(phases, {1, 2});
  if (!bench.work) return text;

  const auto a_step = [&](FlopCount flops) {
    return in_units(flops.approximate() / static_cast<double>(bench.counted_steps), "FLOP");
  };
  Table counts{{"  needed, a step", a_step(bench.work->needed)},
               {"  executed, a step", a_step(bench.work->executed)}};
  if (const auto padding = padding_in(*bench.work))
    counts.push_back({"  padding, of the tokens", percent(*padding)});
  text += "\n" + format_table(counts, {1});

  const std::map<std::string, std::string> remedies{
      {"padding", "packing, with attention within each document"},
      {"flattening", "packing into one row, under a dense mask"},
      {"recomputation", "keeping the activations"},
      {"shared_prefixes", "computing repeated beginnings once"}};
  Table savings{{"  what could be saved, by", "of executed", "estimated gain"}};
  for (const auto& [name, share, gain] : savings_in(bench)) {
    // What would cost more is worth saying only beside packing, which it might be taken for.
    if (share >= kLeastShown ||
        (name == "flattening" && savings.size() > 1 && share <= -kLeastShown))
      savings.push_back({"  " + remedies.at(name), percent(share), fmt::format("{:.2f}x", gain)});
  }
  return savings.size() > 1 ? text + "\n" + format_table(savings, {1, 2}) : text;
}

}  // namespace twinstep
