#pragma once

#include "harness/spec/step_record.h"
#include "optimized/collectives/group.h"
#include "optimized/flops/flop_counter.h"
#include "optimized/packing/micro_batch.h"

namespace twinstep::optimized {

/// What a step adds up beside its gradient. Nothing is divided until all ranks' sums are in: a mean
/// of means would count a token in a short micro-batch for more than one in a long one.
struct StepSums {
  double loss = 0;
  int64_t denominator = 0;
  int64_t documents = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  Flops flops;

  /// Adds all but the loss and the `executed` FLOPs, which come from running it.
  void count(const MicroBatch& batch, const Flops& cost);
  void count(const MicroBatch& batch, const FlopCounter& counter) {
    count(batch, counter.of_micro_batch(batch));
  }

  /// The sums of all ranks, by one collective.
  StepSums over_ranks(Group& group) const;
};

}  // namespace twinstep::optimized
