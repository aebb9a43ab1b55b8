#pragma once

#include "harness/spec/model_spec.h"
#include "harness/spec/step_record.h"
#include "optimized/packing/micro_batch.h"

#include <map>

namespace twinstep::optimized {

/// The pairs of a query and a key in one document, where a query meets at most `window` keys.
int64_t attended_pairs(int64_t length, int64_t window);

/// All of a transformer that its FLOPs depend on. Of experts, it has those that a token meets.
struct FlopShape {
  int64_t layers = 0;
  int64_t hidden_size = 0;
  int64_t vocab_size = 0;
  int64_t block_matrices = 0;  // elements of the blocks' linear layers
  int64_t body = 0;            // parameters outside the embedding tables and the head
  /// By window: the multiply-adds of a pair, for its score and its value, in all such layers.
  std::map<int64_t, FlopCount> per_pair;
};

/// The cost of training on a document, from the model's dimensions (docs/reference/trainer.md).
class FlopCounter {
 public:
  explicit FlopCounter(const ModelSpec& model);
  explicit FlopCounter(FlopShape shape) : shape_(std::move(shape)) {}

  /// Every convention but `executed`, which the kernels tally as they run.
  Flops of_document(int64_t length, int64_t targets) const;
  Flops of_micro_batch(const MicroBatch& batch) const;

 private:
  FlopShape shape_;
};

}  // namespace twinstep::optimized
