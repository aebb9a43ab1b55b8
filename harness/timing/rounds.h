#pragma once

#include "harness/timing/speedup.h"

#include <cstddef>
#include <vector>

namespace twinstep {

/// The time that one trainer took for one step, and the work in it.
struct StepTime {
  double seconds = 0;
  double flops = 0;  // needed
  double tokens = 0;
  double executed = 0;  // FLOPs; only our trainer tallies them
};

StepTime total_of(std::span<const StepTime> times);

/// times[trainer][round], where every trainer took one step in each round.
using Rounds = std::vector<std::vector<StepTime>>;

/// The needed FLOP/s of trainer `a` over those of trainer `b`. Needs two trainers and two rounds.
/// The noise is estimated from all the trainers together, so that a few long rounds are enough.
Speedup relative_speed(const Rounds& times, size_t a, size_t b);

}  // namespace twinstep
