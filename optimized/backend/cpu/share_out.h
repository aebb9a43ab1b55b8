#pragma once

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>

namespace twinstep::optimized {

/// Calls body(task) for each task. Cores are seldom equally fast, so each thread takes the next as
/// it becomes free. Tasks begin in order, so one may wait for an earlier one.
template <typename Body>
void share_out(int64_t tasks, int64_t threads, const Body& body) {
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, std::min(tasks, threads), 1, [&](int64_t, int64_t) {
    for (int64_t task = next++; task < tasks; task = next++) body(task);
  });
}

}  // namespace twinstep::optimized
