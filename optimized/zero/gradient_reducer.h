#pragma once

#include "optimized/model/stores.h"
#include "optimized/zero/partition.h"
#include "optimized/zero/staging.h"

#include <deque>

namespace twinstep::optimized {

/// Sums a step's gradient in fp32 over micro-batches and ranks, a bucket at a time, while backward
/// still runs. Stages 0 and 1 keep the whole gradient and reduce it in the last micro-batch.
/// Stages 2 and 3 reduce in every micro-batch, and keep only this rank's pieces between them.
class GradientReducer final : public GradientStore {
 public:
  /// Enough to hide a reduction behind the next block's backward, and a bound on their memory.
  static constexpr size_t kReductionsInFlight = 2;

  explicit GradientReducer(const Partition& partition);

  /// Sets the sums to zero.
  void begin_step();
  void begin_micro_batch(bool last) { last_ = last; }
  at::Tensor open(size_t bucket) override;
  void close(size_t bucket) override;
  /// Orders later work after the reductions that are under way.
  void end_micro_batch();
  /// With offload, waits until the host has the sums.
  void end_step();

  /// After the step's end: this rank's piece of the sum, where the optimizer's state is.
  const at::Tensor& piece(size_t bucket) const { return pieces_[bucket]; }

  /// With offload, it is called when a bucket's sum is complete but for the event. `end_step` then
  /// waits for the event that it returns.
  std::function<EventPtr(size_t bucket, const EventPtr& on_host)> on_last_term;

  /// For an update that still reads the pieces when the next step begins. That step leaves them
  /// alone, and the update calls `release` for each before the model gets its weights.
  void lend_pieces() { lent_ = true; }
  void release(size_t bucket);

  /// Puts an infinity into the next bucket that closes, as an overflow on this rank would.
  void overflow_once() { overflow_ = true; }

  std::vector<at::Tensor> held_tensors() const;

 private:
  struct Reduction {
    size_t bucket;
    at::Tensor whole;
    EventPtr done;
  };

  void note_arrival(size_t bucket, const EventPtr& on_host);
  void finish_oldest();

  const Partition& partition_;
  bool keeps_whole_;
  std::vector<at::Tensor> wholes_;  // unless `keeps_whole_`, defined only while open
  std::vector<at::Tensor> pieces_;
  std::deque<Reduction> reductions_;
  // With offload, a whole gradient is copied straight into pinned pieces, and else added to them.
  std::unique_ptr<Queue> copies_;
  std::optional<Downloader> downloader_;
  EventPtr on_host_;
  bool last_ = false;
  bool lent_ = false;
  bool overflow_ = false;
};

}  // namespace twinstep::optimized
