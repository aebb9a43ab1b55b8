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
    const Place place = keeps_whole_ ? Place::pinned : partition.state_place;
    pieces_.push_back(keeps_whole_ && !partition.offload
                          ? partition.own_piece(wholes_[bucket])
                          : backend.allocate(plan.piece_size(bucket), at::kFloat, place));
  }
  if (!partition.offload) return;
  if (keeps_whole_) {
    copies_ = backend.make_copy_queue();
  } else {
    downloader_.emplace(backend, staging_size(plan.largest_piece()));
  }
}

void GradientReducer::begin_step() {
  if (std::exchange(lent_, false) && !keeps_whole_) return;
  const Span span("clear gradients");
  for (size_t bucket = 0; bucket < pieces_.size(); ++bucket) {
    (keeps_whole_ ? wholes_ : pieces_)[bucket].zero_();
  }
}

void GradientReducer::release(size_t bucket) {
  if (!keeps_whole_) pieces_[bucket].zero_();  // the others are overwritten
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
  const at::Tensor own = partition_.own_piece(whole);
  if (copies_) {
    copies_->wait(done);
    copies_->copy(pieces_[bucket], own);
    note_arrival(bucket, copies_->record());
    return;  // the buffer stays, so backward has no need to wait
  }
  if (downloader_) {
    done = downloader_->add(pieces_[bucket], own, done);
    note_arrival(bucket, done);
  }
  reductions_.push_back({bucket, whole, done});
  if (reductions_.size() > kReductionsInFlight) finish_oldest();
}

void GradientReducer::note_arrival(size_t bucket, const EventPtr& on_host) {
  on_host_ = last_ && on_last_term ? on_last_term(bucket, on_host) : on_host;
}

void GradientReducer::end_micro_batch() {
  while (!reductions_.empty()) finish_oldest();
}

void GradientReducer::end_step() {
  if (!on_host_) return;
  const Span span("reduce gradients");
  std::exchange(on_host_, {})->synchronize();
}

void GradientReducer::finish_oldest() {
  const Span span("reduce gradients");
  const Reduction oldest = std::move(reductions_.front());
  reductions_.pop_front();
  partition_.backend.compute().wait(oldest.done);
  if (keeps_whole_ || downloader_) return;
  pieces_[oldest.bucket].add_(partition_.own_piece(oldest.whole));
}

std::vector<at::Tensor> GradientReducer::held_tensors() const {
  std::vector<at::Tensor> held = pieces_;
  held.insert(held.end(), wholes_.begin(), wholes_.end());
  for (const Reduction& reduction : reductions_) held.push_back(reduction.whole);
  return held;
}

}  // namespace twinstep::optimized
