#include "harness/timing/interleaved_rounds.h"

#include "harness/io/stopwatch.h"

#include <fmt/format.h>
#include <algorithm>

namespace twinstep {
namespace {

constexpr size_t kFewestRounds = 2;
constexpr size_t kRoundsToSpareOne = 4;

}  // namespace

void InterleavedRounds::warm_up() {
  for (size_t i = 0; i < trainers_.size(); ++i) {
    observer_.progress(fmt::format("warming up: {}", entries_[i].name));
    trainers_[i]->warm_up();
    trainers_[i]->rest();
  }
}

Progress InterleavedRounds::run(const RoundLimits& limits) {
  totals_.assign(trainers_.size(), {});
  const Stopwatch all;
  LoopProgress progress(observer_);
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
  if (round >= kRoundsToSpareOne) {  // the first then counts as warm-up
    for (BenchEntry& entry : entries_) entry.times.erase(entry.times.begin());
  }
  return totals_[0];
}

void InterleavedRounds::take_round(size_t round) {
  const size_t count = trainers_.size();
  for (size_t place = 0; place < count; ++place) {
    const size_t i = round % 2 == 0 ? place : count - 1 - place;
    const Stopwatch stopwatch;
    const StepReport report = trainers_[i]->step();
    StepTime& time = entries_[i].times.emplace_back(StepTime{.seconds = stopwatch.seconds()});
    trainers_[i]->rest();

    entries_[i].losses.push_back(report.loss);
    entries_[i].updates =
        report.totals ? report.totals->updates : entries_[i].updates + (report.loss ? 1 : 0);
    if (!report.totals) continue;
    const Progress before = std::exchange(totals_[i], *report.totals);
    time.flops = totals_[i].flops.needed.approximate() - before.flops.needed.approximate();
    time.executed = totals_[i].flops.executed.approximate() - before.flops.executed.approximate();
    time.tokens = static_cast<double>(totals_[i].tokens - before.tokens);
  }
  const StepTime own = entries_[0].times.back();
  for (BenchEntry& entry : entries_) {
    StepTime& time = entry.times.back();
    if (entry.kind == EntryKind::peer)
      time = {.seconds = time.seconds, .flops = own.flops, .tokens = own.tokens};
  }
}

std::vector<BenchEntry> InterleavedRounds::results() {
  Rounds times;
  for (const BenchEntry& entry : entries_) times.push_back(entry.times);
  std::vector<BenchEntry> results = entries_;
  const size_t reference =
      std::ranges::find(results, EntryKind::reference, &BenchEntry::kind) - results.begin();
  for (size_t i = 0; i < results.size(); ++i) {
    if (reference < results.size() && i != reference) {
      results[i].against_reference = relative_speed(times, i, reference);
    }
    if (i > 0) results[i].against_scenario = relative_speed(times, i, 0);
    results[i].peak_resident_bytes = trainers_[i]->peak_resident_bytes();
  }
  return results;
}

}  // namespace twinstep
