#pragma once

#include "harness/spec/precision.h"

#include <atomic>
#include <cstdint>

namespace twinstep::optimized::simd {

/// Causal attention of one document, for one key head and the `group` query heads that share it.
/// The pointers are to the document's first row and the first of those heads.
struct AttentionHead {
  int64_t length;
  int64_t group;
  int64_t head_dim;
  int64_t window;     // a query meets this many keys, its own included
  float scale;        // of the scores
  Precision working;  // bf16 is multiplied as such where the processor can, and all else in fp32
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

/// Forward is cut into tasks of this many queries, and backward into tasks of as many keys, which
/// stay in L2 with their gradients.
inline constexpr int64_t kRowsOfATask = 384;

/// Every task of backward adds to the gradient of the later queries. They do so in the order of
/// their keys, from the last query down, so that no bit depends on timing.
struct Turn {
  std::atomic<int64_t>* own;            // the queries from this one on have this task's term
  const std::atomic<int64_t>* earlier;  // the same of the task before, which must have begun
};

/// Both do the task that begins at row `first`, on the calling thread and in memory linear in the
/// length. They return their multiply-adds.
int64_t attend(const AttentionHead& head, int64_t first);
int64_t attend_backward(const AttentionHead& head, const AttentionGradients& gradients,
                        int64_t first, Turn turn);

}  // namespace twinstep::optimized::simd
