#pragma once

#include "harness/contract/model_spec.h"
#include "harness/contract/step_record.h"
#include "optimized/packing/micro_batch.h"

namespace twinstep::optimized {

/// The cost of training on a document, from the model's dimensions alone (docs/counting.md).
class FlopCounter {
 public:
  explicit FlopCounter(const ModelSpec& model);

  /// Every convention but `executed`, which the kernels tally as they run.
  Flops of_document(int64_t length, int64_t targets) const;
  Flops of_micro_batch(const MicroBatch& batch) const;

 private:
  ModelSpec model_;
  int64_t block_matrices_ = 0;  // elements of the blocks' linear layers
  int64_t body_ = 0;            // parameters outside the embedding tables and the head
};

}  // namespace twinstep::optimized
