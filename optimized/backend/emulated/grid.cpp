#include "optimized/backend/emulated/grid.h"

#include "harness/io/errors.h"
#include "optimized/backend/emulated/fiber.h"

#include <array>
#include <filesystem>
#include <mutex>

namespace twinstep::optimized::emulated {

Position position;

namespace {

constexpr int kLanes = 32;
constexpr int kMostThreads = 1024;
constexpr int kMostBlocksAlongY = 65535;

/// Where a thread has stopped.
struct Stop {
  enum class Kind : uint8_t { end, barrier, shuffle, misaligned };

  Kind kind = Kind::end;
  std::source_location site;

  bool operator==(const Stop& other) const {
    return kind == other.kind && site.line() == other.site.line();
  }
};

struct Thread {
  std::unique_ptr<Fiber> fiber;
  Stop stop;
  uint64_t sent = 0;
  uint64_t received = 0;
  int lane_mask = 0;
};

struct Machine {
  std::mutex in_use;
  std::array<Thread, kMostThreads> threads;
  const std::function<void()>* body = nullptr;
  bool descending = false;
  std::string dropped_barrier;
  // A round ends when the whole block has stopped. With one token only, a thread that is late to
  // leave a barrier would also acquire what the others have done since.
  std::array<char, 2> tokens{};
  size_t round = 0;
  char abandoned = 0;  // a token that the host acquires only when it gives up a launch

  void* token(size_t of_round) { return &tokens[of_round % 2]; }
  Thread& current() { return threads[position.thread.x]; }
  int nth(int i, int count) const { return descending ? count - 1 - i : i; }
};

Machine& machine() {
  static auto* const the_machine = new Machine;  // its fibers never end
  return *the_machine;
}

std::string name_of(const std::source_location& site) {
  return fmt::format("{}:{}", std::filesystem::path(site.file_name()).filename().string(),
                     site.line());
}

std::string describe(const Stop& stop) {
  if (stop.kind == Stop::Kind::end) return "its end";
  return (stop.kind == Stop::Kind::barrier ? "the barrier at " : "the shuffle at ") +
         name_of(stop.site);
}

void stop_at(const Stop& stop) {
  Thread& own = machine().current();
  own.stop = stop;
  release(&machine().abandoned);
  own.fiber->yield();
}

void end_round_at(const Stop& stop) {
  Machine& m = machine();
  release(m.token(m.round));
  stop_at(stop);
  acquire(m.token(m.round - 1));
}

void thread_main() {
  Machine& m = machine();
  acquire(m.token(m.round - 1));
  while (true) {
    (*m.body)();
    end_round_at({});
  }
}

void require_same_stop(const Machine& m, int one, int other) {
  const Stop& first = m.threads[one].stop;
  const Stop& second = m.threads[other].stop;
  if (first == second) return;
  throw RunError("a kernel's thread {} has reached {}, and thread {} {}", one, describe(first),
                 other, describe(second));
}

// Until it reaches a barrier or its end.
void run_warp(Machine& m, int first) {
  while (true) {
    for (int i = 0; i < kLanes; ++i) {
      position.thread.x = first + m.nth(i, kLanes);
      m.current().fiber->resume();
      if (m.current().stop.kind == Stop::Kind::misaligned) {
        throw RunError("a kernel's thread {} made a misaligned access", position.thread.x);
      }
    }
    for (int lane = 1; lane < kLanes; ++lane) require_same_stop(m, first, first + lane);
    if (m.threads[first].stop.kind != Stop::Kind::shuffle) return;
    Thread* lanes = &m.threads[first];
    for (int i = 0; i < kLanes; ++i) lanes[i].received = lanes[i ^ lanes[i].lane_mask].sent;
  }
}

void run_block(Machine& m, int threads) {
  // What the host and the earlier blocks have done is there for this one to see.
  release(m.token(m.round++));
  do {
    const int warps = threads / kLanes;
    for (int i = 0; i < warps; ++i) run_warp(m, kLanes * m.nth(i, warps));
    for (int warp = 1; warp < warps; ++warp) require_same_stop(m, 0, kLanes * warp);
    acquire(m.token(m.round++));
  } while (m.threads[0].stop.kind == Stop::Kind::barrier);
}

}  // namespace

void run_grid(const gpu::Grid& grid, const std::function<void()>& body) {
  if (grid.x < 1 || grid.y < 1 || grid.y > kMostBlocksAlongY || grid.threads < 1 ||
      grid.threads > kMostThreads || grid.threads % kLanes != 0) {
    throw RunError("a kernel cannot run as {} x {} blocks of {} threads", grid.x, grid.y,
                   grid.threads);
  }
  Machine& m = machine();
  const std::scoped_lock lock(m.in_use);
  for (int i = 0; i < grid.threads; ++i) {
    if (!m.threads[i].fiber) m.threads[i].fiber = std::make_unique<Fiber>(thread_main, i);
  }
  m.body = &body;
  m.descending = !m.descending;
  position.block_size = {static_cast<unsigned>(grid.threads), 1};
  position.grid_size = {static_cast<unsigned>(grid.x), static_cast<unsigned>(grid.y)};
  try {
    for (int y = 0; y < grid.y; ++y) {
      for (int x = 0; x < grid.x; ++x) {
        position.block.x = m.nth(x, grid.x);
        position.block.y = m.nth(y, grid.y);
        run_block(m, grid.threads);
      }
    }
  } catch (const RunError&) {
    acquire(&m.abandoned);
    for (Thread& thread : m.threads) thread.fiber.reset();  // they stand in the middle of `body`
    throw;
  }
}

void launch_next_descending(bool descending) { machine().descending = !descending; }

void barrier(std::source_location site) {
  const std::string& dropped = machine().dropped_barrier;
  if (dropped.empty() || dropped != name_of(site)) end_round_at({Stop::Kind::barrier, site});
}

uint64_t shuffle(uint64_t value, int lane_mask, std::source_location site) {
  Thread& own = machine().current();
  own.sent = value;
  own.lane_mask = lane_mask % kLanes;
  stop_at({Stop::Kind::shuffle, site});
  return own.received;
}

void misaligned_access() { stop_at({Stop::Kind::misaligned}); }

DroppedBarrier::DroppedBarrier(std::string site) { machine().dropped_barrier = std::move(site); }
DroppedBarrier::~DroppedBarrier() { machine().dropped_barrier.clear(); }

}  // namespace twinstep::optimized::emulated
