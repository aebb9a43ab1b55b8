#pragma once

#include "harness/io/tensor_map.h"
#include "harness/spec/training_spec.h"
#include "optimized/collectives/group.h"
#include "optimized/zero/shard_plan.h"

namespace twinstep::optimized {

/// This rank's place in a ZeRO run: what the holders of weights, gradients and moments share.
/// Stage 0 shards nothing, so there every rank has the one and only shard.
struct Partition {
  Partition(std::vector<std::vector<Parameter>> buckets, const ZeroSpec& zero, Precision precision,
            Backend& backend, Group& group);

  /// This rank's piece of a whole bucket, as a view.
  at::Tensor own_piece(const at::Tensor& whole) const {
    return whole.view({plan.shards(), -1})[shard];
  }
  const std::vector<Slice>& own_slices(size_t bucket) const { return plan.slices(bucket, shard); }

  /// Starts to assemble a whole bucket on the device from every rank's piece. `often`: in every
  /// micro-batch, so that the buffer is worth keeping.
  std::pair<at::Tensor, EventPtr> gather(const at::Tensor& piece, bool often = false) const;
  /// A host copy of a whole bucket, by name.
  TensorMap by_name(size_t bucket, const at::Tensor& whole) const;

  ShardPlan plan;
  int shard;
  int stage;
  bool offload;
  bool overlap;       // of an offloaded update with the next forward pass
  Place state_place;  // of master weights, moments and the reduced gradient
  Precision precision;
  Backend& backend;
  Group& group;
};

}  // namespace twinstep::optimized
