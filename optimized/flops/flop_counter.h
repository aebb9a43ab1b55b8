#pragma once

#include "harness/spec/model_spec.h"
#include "harness/spec/step_record.h"
#include "optimized/packing/micro_batch.h"

namespace twinstep::optimized {

/// All of a transformer that its FLOPs depend on.
struct FlopShape {
  int64_t layers = 0;
  int64_t hidden_size = 0;
  int64_t query_size = 0;  // heads times the size of one
  int64_t vocab_size = 0;
  int64_t block_matrices = 0;  // elements of the blocks' linear layers
  int64_t body = 0;            // parameters outside the embedding tables and the head
};

/// The cost of training on a document, from the model's dimensions alone (docs/counting.md).
class FlopCounter {
 public:
  explicit FlopCounter(const ModelSpec& model);
  explicit FlopCounter(const FlopShape& shape) : shape_(shape) {}

  /// Every convention but `executed`, which the kernels tally as they run.
  Flops of_document(int64_t length, int64_t targets) const;
  Flops of_micro_batch(const MicroBatch& batch) const;

 private:
  FlopShape shape_;
};

}  // namespace twinstep::optimized
