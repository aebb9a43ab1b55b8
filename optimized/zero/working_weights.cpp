#include "optimized/zero/working_weights.h"

#include "optimized/backend/span.h"

namespace twinstep::optimized {

WorkingWeights::WorkingWeights(const Partition& partition)
    : partition_(partition), sharded_(partition.stage == 3 && partition.plan.shards() > 1) {
  const ShardPlan& plan = partition.plan;
  for (size_t bucket = 0; bucket < plan.buckets(); ++bucket) {
    const int64_t size = sharded_ ? plan.piece_size(bucket) : plan.bucket_size(bucket);
    stored_.push_back(
        partition.backend.allocate(size, dtype_of(partition.precision), Place::device));
  }
}

void WorkingWeights::prefetch(size_t bucket) {
  if (sharded_ && !gathering_.contains(bucket)) {
    gathering_[bucket] = partition_.gather(stored_[bucket], /*often=*/true);
  }
}

at::Tensor WorkingWeights::acquire(size_t bucket) {
  if (!sharded_) return stored_[bucket];
  const Span span("wait for weights");
  prefetch(bucket);
  auto [whole, gathered] = std::move(gathering_.extract(bucket).mapped());
  partition_.backend.compute().wait(gathered);
  return whole;
}

at::Tensor WorkingWeights::piece(size_t bucket) const {
  return sharded_ ? stored_[bucket] : partition_.own_piece(stored_[bucket]);
}

void WorkingWeights::publish(size_t bucket) {
  if (sharded_ || partition_.plan.shards() == 1) return;
  publishing_.push_back(partition_.group.all_gather(stored_[bucket]));
}

void WorkingWeights::await_published() {
  if (publishing_.empty()) return;
  const Span span("wait for weights");
  for (const EventPtr& arrival : publishing_) partition_.backend.compute().wait(arrival);
  publishing_.clear();
}

std::vector<at::Tensor> WorkingWeights::held_tensors() const {
  std::vector<at::Tensor> held = stored_;
  for (const auto& [bucket, gather] : gathering_) held.push_back(gather.first);
  return held;
}

}  // namespace twinstep::optimized
