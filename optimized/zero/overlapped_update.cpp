#include "optimized/zero/overlapped_update.h"

#include "optimized/backend/span.h"

namespace twinstep::optimized {

OverlappedUpdate::OverlappedUpdate(const Partition& partition, WorkingWeights& weights)
    : partition_(partition), weights_(weights), worker_(partition.backend.make_update_queue()) {}

EventPtr OverlappedUpdate::run_after(const EventPtr& ready, std::function<void()> task) {
  worker_->wait(ready);
  worker_->run(std::move(task));
  return worker_->record();
}

void OverlappedUpdate::start() {
  if (!deferred_) return;
  const Update update = std::exchange(deferred_, {});
  written_.clear();
  published_ = 0;
  for (size_t bucket = 0; bucket < partition_.plan.buckets(); ++bucket) {
    worker_->run([update, bucket] {
      const Span span("overlapped update");
      const EventPtr on_device = update(bucket);
      on_device->synchronize();
    });
    written_.push_back(worker_->record());
  }
}

// Other ranks' pieces are sent for a bucket ahead, so with those the model waits a bucket early.
void OverlappedUpdate::prefetch(size_t bucket) {
  if (partition_.plan.shards() == 1) return;
  publish_up_to(bucket);
  weights_.prefetch(bucket);
}

at::Tensor OverlappedUpdate::acquire(size_t bucket) {
  await(bucket);
  return weights_.acquire(bucket);
}

void OverlappedUpdate::publish_up_to(size_t bucket) {
  start();
  for (; published_ <= bucket && published_ < written_.size(); ++published_) {
    const Span span("wait for update");
    written_[published_]->synchronize();
    weights_.publish(published_);
  }
}

void OverlappedUpdate::await(size_t bucket) {
  publish_up_to(bucket);
  weights_.await_published();
}

}  // namespace twinstep::optimized
