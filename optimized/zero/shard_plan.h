#pragma once

#include "harness/spec/model_spec.h"

#include <cstddef>

namespace twinstep::optimized {

/// The part of one tensor that lies in one shard's piece of a bucket.
struct Slice {
  const Parameter* parameter;
  int64_t in_tensor;  // where it begins in the flattened tensor
  int64_t in_piece;   // and in the piece
  int64_t size;
  /// For a tensor that lies in several pieces: its number among all such tensors.
  std::optional<size_t> split_index;
};

/// Cuts each bucket into equal pieces, one a shard, wherever the cuts fall. So every rank has the
/// same work in every bucket, and a bucket can be reduced or gathered on its own.
class ShardPlan {
 public:
  ShardPlan(std::vector<std::vector<Parameter>> buckets, int shards);
  ShardPlan(const ShardPlan&) = delete;  // the slices point into it
  ShardPlan& operator=(const ShardPlan&) = delete;

  static int64_t piece_size_of(const std::vector<Parameter>& bucket, int64_t shards);

  int shards() const { return shards_; }
  size_t buckets() const { return buckets_.size(); }
  /// In the order in which they lie in the bucket, without gaps.
  const std::vector<Parameter>& parameters(size_t bucket) const { return buckets_[bucket]; }

  int64_t piece_size(size_t bucket) const { return piece_sizes_[bucket]; }
  int64_t largest_piece() const;
  /// With the padding at its end, which no slice covers.
  int64_t bucket_size(size_t bucket) const { return piece_sizes_[bucket] * shards_; }

  const std::vector<Slice>& slices(size_t bucket, int shard) const {
    return slices_[bucket][shard];
  }
  size_t split_tensors() const { return split_tensors_; }

 private:
  std::vector<std::vector<Parameter>> buckets_;
  int shards_;
  std::vector<int64_t> piece_sizes_;
  std::vector<std::vector<std::vector<Slice>>> slices_;  // [bucket][shard]
  size_t split_tensors_ = 0;
};

}  // namespace twinstep::optimized
