#pragma once

#include <cstdint>

namespace twinstep::optimized::simd {

/// Causal attention of one document, for one key head and the `group` query heads that share it.
/// The pointers are to the document's first row and the first of those heads.
struct AttentionTask {
  int64_t length;
  int64_t group;
  int64_t head_dim;
  int64_t window;  // a query meets this many keys, its own included
  float scale;     // of the scores
  const float* q;
  const float* k;
  const float* v;
  int64_t qkv_stride;
  float* output;
  int64_t output_stride;
  float* log_sums;  // [group, length]
  int64_t log_sums_stride;
};

/// Laid out like the values they belong to.
struct AttentionGradients {
  const float* d_output;
  float* d_q;
  float* d_k;
  float* d_v;
};

/// Both run on the calling thread, in memory linear in the length, and return their multiply-adds.
int64_t attend(const AttentionTask& task);
int64_t attend_backward(const AttentionTask& task, const AttentionGradients& gradients);

}  // namespace twinstep::optimized::simd
