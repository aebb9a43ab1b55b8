#pragma once

// What `bench` measures, and its forms as JSON and as text.

#include "harness/timing/bench_entry.h"
#include "harness/timing/timeline.h"

namespace twinstep {

struct Benchmark {
  /// The reference, the ladder from the bottom up to the scenario itself, then the others.
  std::vector<BenchEntry> entries;
  double matmul_ceiling = 0;  // FLOP/s
  double memory_ceiling = 0;  // bytes/s
  TimeShares phases;
  TimeShares operations;
};

/// Why a speed may not mean what it seems to: skipped steps, other losses, other work.
/// `own` is the scenario's entry.
std::vector<std::string> caveats_of(const BenchEntry& entry, const BenchEntry& own);

Json shares_json(const TimeShares& shares);
Json benchmark_json(const Benchmark& benchmark);
std::string format_benchmark(const Benchmark& benchmark);

}  // namespace twinstep
