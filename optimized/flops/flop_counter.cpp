#include "optimized/flops/flop_counter.h"

#include <algorithm>

namespace twinstep::optimized {

FlopCounter::FlopCounter(const ModelSpec& model)
    : shape_{model.layers, model.hidden_size, model.heads * model.head_dim, model.vocab_size} {
  using enum ParameterRole;
  for (const Parameter& parameter : parameters_of(model)) {
    if (parameter.role == matrix) shape_.block_matrices += parameter.size();
    if (parameter.role != embedding && parameter.role != head) shape_.body += parameter.size();
  }
}

Flops FlopCounter::of_document(int64_t length, int64_t targets) const {
  const FlopCount s = length;
  const FlopCount l = shape_.layers;
  const FlopCount h = shape_.hidden_size;
  const FlopCount head = h * shape_.vocab_size;
  // A pair of positions costs 2 products (scores, mixing) x 2 FLOPs x 3 passes per query element.
  const FlopCount per_pair = 12 * l * shape_.query_size;
  const int64_t causal_pairs = length * (length + 1) / 2;
  return {
      .needed = 6 * s * shape_.block_matrices + per_pair * causal_pairs + 6 * head * targets,
      .six_nd = 6 * s * shape_.body,
      // 96 s l h^2 (1 + s/6h + V/16lh), multiplied out so that it stays an integer.
      .megatron = 96 * s * l * h * h + 16 * s * s * l * h + 6 * s * head,
      .palm = s * (6 * (head + shape_.body) + per_pair * s),
  };
}

Flops FlopCounter::of_micro_batch(const MicroBatch& batch) const {
  Flops flops;
  auto first_target = batch.target_rows.begin();
  for (size_t i = 0; i < batch.lengths.size(); ++i) {
    const auto next = std::lower_bound(first_target, batch.target_rows.end(), batch.bounds[i + 1]);
    flops += of_document(batch.lengths[i], next - first_target);
    first_target = next;
  }
  return flops;
}

}  // namespace twinstep::optimized
