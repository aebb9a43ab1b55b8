#include "harness/timing/interleaved_rounds.h"

#include "harness/cli/terminal_observer.h"
#include "harness/io/stopwatch.h"

#include <fmt/format.h>
#include <algorithm>

namespace twinstep {
namespace {

constexpr size_t kFewestRounds = 2;
constexpr size_t kRoundsToSpareOne = 4;

}  // namespace

void Field::warm_up() {
  for (size_t i = 0; i < contestants_.size(); ++i) {
    show_progress(fmt::format("warming up: {}", entries_[i].name));
    contestants_[i]->warm_up();
    contestants_[i]->rest();
  }
}

Progress Field::race(const RoundLimits& limits) {
  totals_.assign(contestants_.size(), {});
  const Stopwatch all;
  ProgressLine progress;
  double longest = 0;
  size_t round = 0;
  for (; round < kFewestRounds ||
         (std::cmp_less(round, limits.rounds) && all.seconds() + longest < limits.seconds);
       ++round) {
    progress.update(fmt::format("timing round {}", round + 1));
    const Stopwatch one;
    take_round(round);
    longest = std::max(longest, one.seconds());
  }
  if (round >= kRoundsToSpareOne) {  // as more warm-up
    for (BenchEntry& entry : entries_) entry.laps.erase(entry.laps.begin());
  }
  return totals_[0];
}

void Field::take_round(size_t round) {
  const size_t count = contestants_.size();
  for (size_t turn = 0; turn < count; ++turn) {
    const size_t i = round % 2 == 0 ? turn : count - 1 - turn;
    const Stopwatch stopwatch;
    const StepReport report = contestants_[i]->step();
    Lap& lap = entries_[i].laps.emplace_back(Lap{.seconds = stopwatch.seconds()});
    contestants_[i]->rest();

    entries_[i].losses.push_back(report.loss);
    entries_[i].updates =
        report.totals ? report.totals->updates : entries_[i].updates + (report.loss ? 1 : 0);
    if (!report.totals) continue;
    const Progress before = std::exchange(totals_[i], *report.totals);
    lap.flops = totals_[i].flops.needed.approximate() - before.flops.needed.approximate();
    lap.tokens = static_cast<double>(totals_[i].tokens - before.tokens);
  }
  const Lap own = entries_[0].laps.back();
  for (BenchEntry& entry : entries_) {
    Lap& lap = entry.laps.back();
    if (entry.kind == EntryKind::peer) lap = {lap.seconds, own.flops, own.tokens};
  }
}

std::vector<BenchEntry> Field::results() {
  Rounds laps;
  for (const BenchEntry& entry : entries_) laps.push_back(entry.laps);
  std::vector<BenchEntry> results = entries_;
  const size_t reference =
      std::ranges::find(results, EntryKind::reference, &BenchEntry::kind) - results.begin();
  for (size_t i = 0; i < results.size(); ++i) {
    if (reference < results.size() && i != reference) {
      results[i].against_reference = relative_speed(laps, i, reference);
    }
    if (i > 0) results[i].against_scenario = relative_speed(laps, i, 0);
    results[i].peak_resident_bytes = contestants_[i]->peak_resident_bytes();
  }
  return results;
}

}  // namespace twinstep
