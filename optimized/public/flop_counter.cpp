#include <twinstep/flop_counter.h>

#include "optimized/flops/flop_counter.h"
#include "optimized/public/require.h"

namespace twinstep {

FlopCounter::FlopCounter(const TransformerShape& shape) : shape_(shape) {
  require(std::min({shape.layers, shape.hidden_size, shape.query_size, shape.vocab_size,
                    shape.block_matrices}) > 0,
          "FlopCounter: every size of the TransformerShape must be positive");
}

void FlopCounter::add(const PackedBatch& batch) {
  const optimized::FlopCounter counter(optimized::FlopShape{
      .layers = shape_.layers,
      .hidden_size = shape_.hidden_size,
      .vocab_size = shape_.vocab_size,
      .block_matrices = shape_.block_matrices,
      .per_pair = {{INT64_MAX, FlopCount(2) * shape_.layers * shape_.query_size}}});
  // The head's share depends on the number of targets, and not on their documents.
  FlopCount total =
      FlopCount::parse(total_) + counter.of_document(0, batch.target_ids.numel()).needed;
  const at::Tensor lengths = batch.bounds.diff().cpu();
  for (const int64_t length : std::span(lengths.const_data_ptr<int64_t>(), lengths.numel())) {
    total += counter.of_document(length, 0).needed;
  }
  total_ = total.decimal();
}

}  // namespace twinstep
