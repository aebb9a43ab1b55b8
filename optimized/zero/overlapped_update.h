#pragma once

#include "optimized/zero/working_weights.h"

namespace twinstep::optimized {

/// Runs an offloaded update on a worker, a bucket at a time and in the order of the forward pass.
/// The model asks this for its weights, and so waits only for the bucket that it is about to read.
/// The worker makes no collective call.
class OverlappedUpdate final : public WeightStore {
 public:
  /// Writes this rank's piece of a bucket. The event: that is on the device.
  using Update = std::function<EventPtr(size_t bucket)>;

  OverlappedUpdate(const Partition& partition, WorkingWeights& weights);

  /// Runs `task` on the worker once `ready` has happened. The event is its end.
  EventPtr run_after(const EventPtr& ready, std::function<void()> task);

  /// Nothing runs before `start`, so no work falls between two steps, where no timer would see it.
  void defer(Update update) { deferred_ = std::move(update); }
  void start();
  /// After it, the whole update has been made, on all ranks. It is collective.
  void finish() { await(partition_.plan.buckets() - 1); }

  void prefetch(size_t bucket) override;
  at::Tensor acquire(size_t bucket) override;

 private:
  void publish_up_to(size_t bucket);
  void await(size_t bucket);

  const Partition& partition_;
  WorkingWeights& weights_;
  Update deferred_;
  std::vector<EventPtr> written_;  // by bucket, of the last update that was started
  size_t published_ = 0;           // of those
  std::unique_ptr<HostQueue> worker_;
};

}  // namespace twinstep::optimized
