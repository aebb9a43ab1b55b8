#include "optimized/zero/gradient_reducer.h"

#include "optimized/backend/span.h"

namespace twinstep::optimized {

GradientReducer::GradientReducer(const Partition& partition)
    : partition_(partition),
      keeps_whole_(partition.stage < 2 || (partition.plan.shards() == 1 && !partition.offload)),
      wholes_(partition.plan.buckets()) {
  Backend& backend = partition.backend;
  const ShardPlan& plan = partition.plan;
  for (size_t bucket = 0; bucket < plan.buckets(); ++bucket) {
    if (keeps_whole_) {
      wholes_[bucket] = backend.allocate(plan.bucket_size(bucket), at::kFloat, Place::device);
    }
    pieces_.push_back(
        keeps_whole_ && !partition.offload
            ? partition.own_piece(wholes_[bucket])
            : backend.allocate(plan.piece_size(bucket), at::kFloat, partition.state_place));
  }
  if (partition.offload) downloader_.emplace(backend, staging_size(plan.largest_piece()));
}

void GradientReducer::begin_step() {
  const Span span("clear gradients");
  for (size_t bucket = 0; bucket < pieces_.size(); ++bucket) {
    if (keeps_whole_) wholes_[bucket].zero_();
    if (!keeps_whole_ || partition_.offload) pieces_[bucket].zero_();
  }
}

at::Tensor GradientReducer::open(size_t bucket) {
  if (!wholes_[bucket].defined()) {
    const Span span("clear gradients");
    const int64_t size = partition_.plan.bucket_size(bucket);
    wholes_[bucket] = partition_.backend.borrow(size, at::kFloat).zero_();
  }
  return wholes_[bucket];
}

void GradientReducer::close(size_t bucket) {
  if (std::exchange(overflow_, false)) wholes_[bucket][0] = INFINITY;
  if (keeps_whole_ && !last_) return;

  const at::Tensor whole = keeps_whole_ ? wholes_[bucket] : std::exchange(wholes_[bucket], {});
  Group& group = partition_.group;
  EventPtr done = partition_.stage == 0 ? group.all_reduce(whole) : group.reduce_scatter(whole);
  if (downloader_) done = downloader_->add(pieces_[bucket], partition_.own_piece(whole), done);
  reductions_.push_back({bucket, whole, done});
  if (reductions_.size() > kReductionsInFlight) finish_oldest();
}

void GradientReducer::end_micro_batch() {
  while (!reductions_.empty()) finish_oldest();
}

void GradientReducer::finish_oldest() {
  const Span span("reduce gradients");
  const Reduction oldest = std::move(reductions_.front());
  reductions_.pop_front();
  if (downloader_) {
    oldest.done->synchronize();
    return;
  }
  partition_.backend.compute().wait(oldest.done);
  if (!keeps_whole_) pieces_[oldest.bucket].add_(partition_.own_piece(oldest.whole));
}

std::vector<at::Tensor> GradientReducer::held_tensors() const {
  std::vector<at::Tensor> held = pieces_;
  held.insert(held.end(), wholes_.begin(), wholes_.end());
  for (const Reduction& reduction : reductions_) held.push_back(reduction.whole);
  return held;
}

}  // namespace twinstep::optimized
