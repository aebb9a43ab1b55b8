#include "optimized/flops/flop_counter.h"

#include <algorithm>

namespace twinstep::optimized {

int64_t attended_pairs(int64_t length, int64_t window) {
  const int64_t widest = std::min(length, window);
  return widest * (widest + 1) / 2 + (length - widest) * widest;
}

FlopCounter::FlopCounter(const ModelSpec& model)
    : shape_{std::ssize(model.layers), model.hidden_size, model.vocab_size} {
  using enum ParameterRole;
  for (const Parameter& each : parameters_of(model)) {
    if (each.role == matrix) shape_.block_matrices += each.active_size();
    if (each.role != embedding && each.role != head) shape_.body += each.active_size();
  }
  for (const LayerSpec& layer : model.layers) {
    const AttentionSpec& attention = layer.attention;
    shape_.per_pair[attention.window.value_or(INT64_MAX)] +=
        attention.heads * (attention.head_dim + attention.value_dim());
  }
}

Flops FlopCounter::of_document(int64_t length, int64_t targets) const {
  const FlopCount s = length;
  const FlopCount l = shape_.layers;
  const FlopCount h = shape_.hidden_size;
  const FlopCount head = h * shape_.vocab_size;
  FlopCount attention;
  FlopCount per_pair;
  for (const auto& [window, multiply_adds] : shape_.per_pair) {
    attention += multiply_adds * attended_pairs(length, window);
    per_pair += multiply_adds;
  }
  return {
      // 2 FLOPs a multiply-add, and backward costs twice the forward.
      .needed = 6 * (s * shape_.block_matrices + attention + head * targets),
      .six_nd = 6 * s * shape_.body,
      // 96 s l h^2 (1 + s/6h + V/16lh), multiplied out so that it stays an integer.
      .megatron = 96 * s * l * h * h + 16 * s * s * l * h + 6 * s * head,
      .palm = 6 * s * (head + shape_.body + per_pair * s),
  };
}

Flops FlopCounter::of_micro_batch(const MicroBatch& batch) const {
  Flops flops;
  for (size_t i = 0; i < batch.lengths.size(); ++i)
    flops += of_document(batch.lengths[i], batch.target_bounds[i + 1] - batch.target_bounds[i]);
  return flops;
}

}  // namespace twinstep::optimized
