#pragma once

#include "harness/spec/model_spec.h"

#include <ATen/core/Tensor.h>

namespace twinstep::optimized {

/// Where a tensor lies in its bucket. The same slot finds the weights and the gradient.
struct Slot {
  int64_t offset = 0;
  std::vector<int64_t> shape;  // empty: the model has no such tensor
  std::vector<int64_t> strides;

  /// Undefined where the model has no such tensor.
  at::Tensor in(const at::Tensor& bucket) const {
    if (shape.empty()) return {};
    return bucket.as_strided(shape, strides, bucket.storage_offset() + offset);
  }
};

/// A linear layer, whose weight is seen as [in, out] however it is stored, or a norm.
struct Layer {
  Slot weight;
  Slot bias;
};

struct BlockLayout {
  Layer attention_norm;
  Layer qkv;
  Layer q_norm;
  Layer k_norm;
  Layer attention_out;
  Layer attention_post_norm;
  Layer mlp_norm;
  Layer mlp_in;
  Layer mlp_out;
  Layer mlp_post_norm;
};

/// The parameters as flat buckets: the embeddings, each block, then the last norm and the head.
/// The matrices of q, k and v lie side by side, and so do gate and up: each group is one product.
struct ModelLayout {
  explicit ModelLayout(const ModelSpec& model);

  static constexpr size_t kEmbeddingBucket = 0;
  static size_t block_bucket(size_t layer) { return layer + 1; }
  size_t output_bucket() const { return buckets.size() - 1; }

  std::vector<std::vector<Parameter>> buckets;
  Slot token_embedding;
  Slot position_embedding;
  std::vector<BlockLayout> blocks;
  Layer final_norm;
  Layer head;  // in the embedding bucket if tied
};

}  // namespace twinstep::optimized
