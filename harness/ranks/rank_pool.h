#pragma once

#include "harness/ranks/child_ranks.h"

#include <map>

namespace twinstep {

/// Idle ranks, kept for the next run. Starting a process takes longer than a small scenario does.
class RankPool {
 public:
  /// What processes must have been started with, to serve a run.
  struct Kind {
    int size;
    double stall_seconds;
    double timeout_seconds;

    friend auto operator<=>(const Kind&, const Kind&) = default;
  };

  std::unique_ptr<ChildRanks> take(const Kind& kind) {
    if (auto idle = idle_.extract(kind)) return std::move(idle.mapped());
    return std::make_unique<ChildRanks>(kind.size, kind.stall_seconds);
  }

  void give_back(const Kind& kind, std::unique_ptr<ChildRanks> ranks) {
    if (ranks->alive()) idle_[kind] = std::move(ranks);
  }

 private:
  std::map<Kind, std::unique_ptr<ChildRanks>> idle_;
};

}  // namespace twinstep
