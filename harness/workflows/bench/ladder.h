#pragma once

#include "harness/input/scenario/scenario.h"

namespace twinstep {

/// The optimized trainer with some of its techniques off.
struct Rung {
  std::string name;                    // what it adds to the rung below
  std::vector<std::string> overrides;  // KEY=VALUE, that turn the scenario into it
};

/// From padded rows and plain LibTorch calls on one rank of `total_threads`, a technique at a time,
/// up to the scenario itself, which is the last. What the scenario has off gets no rung.
std::vector<Rung> ladder_of(const Scenario& scenario, int total_threads);

}  // namespace twinstep
