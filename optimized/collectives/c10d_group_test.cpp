#include "optimized/collectives/c10d_group.h"

#include "harness/testing/fixtures.h"
#include "optimized/backend/cpu/cpu_backend.h"

#include <ATen/ops/arange.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <future>

namespace twinstep::optimized {
namespace {

TEST(GlooGroup, ReduceScattersPiecesOfSeveralChunksBesideOtherCollectives) {
  constexpr int kRanks = 3;
  const auto store = c10::make_intrusive<c10d::HashStore>();
  const auto one_rank = [&](int rank) {
    CpuBackend backend;
    const auto group =
        make_c10d_group(backend, connect_gloo({.store = store, .rank = rank, .size = kRanks}));
    std::vector<std::tuple<at::Tensor, at::Tensor, EventPtr>> started;
    for (const int64_t piece : {(2 << 20) + 5, 1, 1 << 20}) {
      const at::Tensor values = at::arange(kRanks * piece).remainder(1009).to(at::kFloat);
      const at::Tensor buffer = values.mul(rank + 1);
      started.emplace_back(values.mul(1 + 2 + 3), buffer, group->reduce_scatter(buffer));
      EXPECT_EQ(group->sum({1})[0], kRanks);
    }
    for (const auto& [expected, buffer, done] : started) {
      done->synchronize();
      EXPECT_TRUE(buffer.chunk(kRanks)[rank].equal(expected.chunk(kRanks)[rank])) << rank;
    }
    group->sum({0});  // so that no rank hangs up early
  };
  std::array<std::future<void>, kRanks> ranks;
  for (int rank = 0; rank < kRanks; ++rank)
    ranks[rank] = std::async(std::launch::async, one_rank, rank);
  for (std::future<void>& rank : ranks) rank.get();
}

}  // namespace
}  // namespace twinstep::optimized
