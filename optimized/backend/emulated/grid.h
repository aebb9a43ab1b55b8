#pragma once

// CUDA's threads on the host. Blocks run one after another. Each thread of a block is a fiber,
// which runs until it reaches a shuffle, a barrier or its end, and a warp runs as far ahead of the
// others as its barriers let it. Launches alternate between ascending and descending order, so a
// result that depends on the order does not repeat.
//
// The sanitizers are told of the fibers. To the thread sanitizer only a barrier orders them. It
// tells about 250 threads apart, and may miss a race in a larger block.

#include "optimized/backend/gpu/kernels/launches.h"

#include <functional>
#include <source_location>
#include <string>

namespace twinstep::optimized::emulated {

struct Index {
  unsigned x = 0;
  unsigned y = 0;
};

/// Of the fiber that is running.
struct Position {
  Index thread;
  Index block;
  Index block_size;
  Index grid_size;
};
extern Position position;

/// Runs `body` as each thread, and returns when all have ended. One grid runs at a time in a
/// process. Throws RunError for what a GPU would refuse or leaves undefined: a bad grid, a
/// misaligned access, a barrier or a shuffle that only some threads reach.
void run_grid(const gpu::Grid& grid, const std::function<void()>& body);

/// Sets the order of the next launch.
void launch_next_descending(bool descending);

// For `body`:
void barrier(std::source_location site);
/// The `value` of lane (own lane ^ lane_mask).
uint64_t shuffle(uint64_t value, int lane_mask, std::source_location site);
void misaligned_access();

/// While it lives, the barrier at `site`, a "file:line", does nothing.
class DroppedBarrier {
 public:
  explicit DroppedBarrier(std::string site);
  DroppedBarrier(const DroppedBarrier&) = delete;
  DroppedBarrier& operator=(const DroppedBarrier&) = delete;
  ~DroppedBarrier();
};

}  // namespace twinstep::optimized::emulated
