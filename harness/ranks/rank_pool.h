#pragma once

#include "harness/ranks/child_ranks.h"

#include <map>

namespace twinstep {

/// Idle ranks, kept for the next run. Starting a process takes longer than a small scenario does.
class RankPool {
 public:
  std::unique_ptr<ChildRanks> take(const ChildRanksSpec& spec) {
    if (auto idle = idle_.extract(spec)) return std::move(idle.mapped());
    return std::make_unique<ChildRanks>(spec);
  }

  void give_back(std::unique_ptr<ChildRanks> ranks) {
    const ChildRanksSpec spec = ranks->spec();
    if (ranks->alive()) idle_[spec] = std::move(ranks);
  }

 private:
  std::map<ChildRanksSpec, std::unique_ptr<ChildRanks>> idle_;
};

}  // namespace twinstep
