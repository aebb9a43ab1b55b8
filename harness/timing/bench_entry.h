#pragma once

#include "harness/io/enum_names.h"
#include "harness/io/json.h"
#include "harness/timing/rounds.h"

namespace twinstep {

enum class EntryKind : uint8_t { reference, ladder, versus, peer };
constexpr auto names_of(EntryKind) { return names("reference", "ladder", "versus", "peer"); }

/// One of the trainers that were timed.
struct BenchEntry {
  std::string name;
  EntryKind kind = EntryKind::ladder;
  std::vector<std::string> overrides;         // of the scenario, for ladder and versus
  Json about;                                 // what a peer said of itself
  std::vector<StepTime> times;                // one for each round, without the warm-up
  std::vector<std::optional<double>> losses;  // of every step, from the first
  int64_t updates = 0;                        // how many of those moved the weights
  double ceiling = 0;                         // FLOP/s, at its own precision and on its own threads
  std::optional<Speedup> against_reference;   // its speed over the reference's
  std::optional<Speedup> against_scenario;
  std::optional<int64_t> peak_resident_bytes;  // summed over its processes
};

}  // namespace twinstep
