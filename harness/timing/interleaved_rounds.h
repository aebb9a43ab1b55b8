#pragma once

#include "harness/io/observer.h"
#include "harness/timing/bench_entry.h"
#include "harness/timing/timed_trainer.h"

namespace twinstep {

/// When to stop taking rounds. Two are always taken.
struct RoundLimits {
  double seconds = 0;  // no round is begun that would end later than this
  int64_t rounds = 0;
};

/// The trainers of one benchmark, which take steps in turn.
class InterleavedRounds {
 public:
  explicit InterleavedRounds(Observer& observer) : observer_(observer) {}

  /// Add the scenario's own trainer first. Peers report no FLOPs or tokens, and are credited with
  /// that one's.
  template <typename T>
  T& add(BenchEntry entry, std::unique_ptr<T> trainer) {
    T& added = *trainer;
    entries_.push_back(std::move(entry));
    trainers_.push_back(std::move(trainer));
    return added;
  }

  void warm_up();

  /// In each round every trainer takes one step, and the order is the last round's reversed, so
  /// that a machine that speeds up or slows down favours none. Returns the first one's totals.
  Progress run(const RoundLimits& limits);

  /// In the order in which they were added.
  std::vector<BenchEntry> results();

 private:
  void take_round(size_t round);

  Observer& observer_;
  std::vector<BenchEntry> entries_;
  std::vector<std::unique_ptr<TimedTrainer>> trainers_;
  std::vector<Progress> totals_;
};

}  // namespace twinstep
