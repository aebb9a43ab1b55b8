#include "optimized/zero/shard_plan.h"

#include <algorithm>

namespace twinstep::optimized {

int64_t ShardPlan::piece_size_of(const std::vector<Parameter>& bucket, int64_t shards) {
  int64_t size = 0;
  for (const Parameter& parameter : bucket) size += parameter.size();
  return (size + shards - 1) / shards;
}

int64_t ShardPlan::largest_piece() const { return std::ranges::max(piece_sizes_); }

ShardPlan::ShardPlan(std::vector<std::vector<Parameter>> buckets, int shards)
    : buckets_(std::move(buckets)), shards_(shards) {
  for (const std::vector<Parameter>& bucket : buckets_) {
    const int64_t piece = piece_size_of(bucket, shards);
    piece_sizes_.push_back(piece);
    auto& by_shard = slices_.emplace_back(shards);

    int64_t begin = 0;
    for (const Parameter& parameter : bucket) {
      const int64_t end = begin + parameter.size();
      std::optional<size_t> split_index;
      if (begin / piece != (end - 1) / piece) split_index = split_tensors_++;
      for (int64_t at = begin; at < end;) {
        const int64_t count = std::min(end - at, piece - at % piece);
        by_shard[at / piece].push_back({&parameter, at - begin, at % piece, count, split_index});
        at += count;
      }
      begin = end;
    }
  }
}

}  // namespace twinstep::optimized
