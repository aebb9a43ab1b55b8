#pragma once

#include "harness/io/observer.h"
#include "harness/workflows/job.h"

namespace twinstep {

/// Runs one scenario on both trainers and fills in `result`. First the optimized trainer is
/// recorded and judged step by step. If it passes, it runs again unrecorded, step for step beside
/// the reference, to be timed; that goes on for at least `min_time` seconds. With
/// `timed = false` it runs again just once, alone, and takes its ranks from the pool.
/// Throws if the run cannot finish.
void run_twins(const Job& job, RankPool& pool, double min_time, const std::string& label,
               Observer& observer, ScenarioResult& result);

}  // namespace twinstep
