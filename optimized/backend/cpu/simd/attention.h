#pragma once

#include "harness/spec/precision.h"
#include "optimized/backend/branch.h"

#include <atomic>
#include <cstdint>

namespace twinstep::optimized::simd {

/// Causal attention in one tree of a micro-batch, for one key head and the `group` query heads that
/// share it. The pointers are to the micro-batch's first row and the first of those heads.
struct AttentionHead {
  Branches branches;  // of all trees
  int64_t tree_rows;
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
  float* log_sums;  // [group, rows]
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

/// Rows of one branch that follow each other.
struct Run {
  int64_t branch;
  int64_t position;  // of the first
  int64_t count;
  /// In backward no path leaves a run before its end. The later queries of its own branch meet its
  /// keys, and so do all those of the following branches, up to this one.
  int64_t end_of_subtree;
};

/// Every task of backward adds to the gradient of the later queries. They do so in the order of
/// their keys, from the last query down, so that no bit depends on timing.
struct Turn {
  std::atomic<int64_t>* own;  // the rows from this one on have this task's term
  /// The same of the task before it on the path, which must have begun. Null at a root.
  const std::atomic<int64_t>* earlier;
};

/// Both work on the calling thread, in memory linear in the path's length. They return their
/// multiply-adds.
int64_t attend(const AttentionHead& head, const Run& queries);
int64_t attend_backward(const AttentionHead& head, const AttentionGradients& gradients,
                        const Run& keys, Turn turn);

}  // namespace twinstep::optimized::simd
