#include "optimized/zero/shard_plan.h"

#include "harness/testing/fixtures.h"

namespace twinstep::optimized {
namespace {

using namespace twinstep::testing;

std::vector<std::vector<Parameter>> random_buckets(std::mt19937_64& random) {
  std::vector<std::vector<Parameter>> buckets(pick(random, 1, 3));
  for (std::vector<Parameter>& bucket : buckets) {
    bucket.resize(pick(random, 1, 6));
    for (Parameter& tensor : bucket) tensor.shape = {pick(random, 1, 3), pick(random, 1, 9)};
  }
  return buckets;
}

TEST(ShardPlan, CoversEveryElementOnceInOrderAndKnowsWhichTensorsAreSplit) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    SCOPED_TRACE(trial);
    const ShardPlan plan(random_buckets(random), static_cast<int>(pick(random, 1, 12)));
    std::set<size_t> split_indices;
    size_t split_tensors = 0;
    for (size_t bucket = 0; bucket < plan.buckets(); ++bucket) {
      std::map<const Parameter*, int64_t> covered;
      std::map<const Parameter*, std::vector<std::optional<size_t>>> marks;
      int64_t position = 0;
      for (int shard = 0; shard < plan.shards(); ++shard) {
        for (const Slice& slice : plan.slices(bucket, shard)) {
          ASSERT_GT(slice.size, 0);
          ASSERT_EQ(shard * plan.piece_size(bucket) + slice.in_piece, position);
          ASSERT_LE(slice.in_piece + slice.size, plan.piece_size(bucket));
          ASSERT_EQ(slice.in_tensor, covered[slice.parameter]);
          position += slice.size;
          covered[slice.parameter] += slice.size;
          marks[slice.parameter].push_back(slice.split_index);
        }
      }
      ASSERT_LT(plan.bucket_size(bucket) - position, plan.shards())
          << "the least padding that divides";
      for (const Parameter& tensor : plan.parameters(bucket)) {
        const auto& own = marks[&tensor];
        ASSERT_EQ(covered[&tensor], tensor.size());
        ASSERT_THAT(own, ::testing::Each(own[0]));
        ASSERT_EQ(own[0].has_value(), own.size() > 1);
        if (own.size() == 1) continue;
        ++split_tensors;
        split_indices.insert(own[0].value_or(0));
      }
    }
    ASSERT_EQ(plan.split_tensors(), split_tensors);
    ASSERT_EQ(split_indices.size(), split_tensors);
    ASSERT_THAT(split_indices, ::testing::Each(::testing::Lt(split_tensors)));
  }
}

}  // namespace
}  // namespace twinstep::optimized
