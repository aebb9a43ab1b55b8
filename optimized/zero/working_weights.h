#pragma once

#include "optimized/model/stores.h"
#include "optimized/zero/partition.h"

namespace twinstep::optimized {

/// The weights that the model reads, on the device in working precision. Up to stage 2 every rank
/// has them whole. In stage 3 it has its pieces, and a bucket is gathered each time it is used.
class WorkingWeights final : public WeightStore {
 public:
  explicit WorkingWeights(const Partition& partition);

  void prefetch(size_t bucket) override;
  at::Tensor acquire(size_t bucket) override;

  /// The part that this rank's optimizer writes.
  at::Tensor piece(size_t bucket) const;
  /// Starts to send that part, once it is written, to the ranks that keep a copy.
  void publish(size_t bucket);
  /// Orders later work after the arrival of all that was published.
  void await_published();

  std::vector<at::Tensor> held_tensors() const;

 private:
  const Partition& partition_;
  bool sharded_;
  std::vector<at::Tensor> stored_;  // whole buckets, or pieces if `sharded_`
  std::map<size_t, std::pair<at::Tensor, EventPtr>> gathering_;
  std::vector<EventPtr> publishing_;
};

}  // namespace twinstep::optimized
