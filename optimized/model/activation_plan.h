#pragma once

#include "harness/spec/training_spec.h"

namespace twinstep::optimized {

/// How the model keeps its activations, which depends on the kernels, and the memory that takes.
/// For a mixture of experts that is an estimate: the experts that a token meets count as one MLP.
class ActivationPlan {
 public:
  explicit ActivationPlan(const TrainingSpec& spec);

  at::ScalarType working() const { return dtype_of(spec_.precision); }
  /// Of what is neither the residual stream nor read by a matrix product.
  at::ScalarType activations() const { return fused_on_gpu_ ? working() : at::kFloat; }
  /// Whether the attention kernel allocates its results, outside the workspace.
  bool attention_allocates() const { return fused_on_gpu_; }

  /// The elements from one row of logits to the next.
  int64_t logits_stride() const;
  /// The logits are made in equal chunks of this many rows, and never all exist at once. A tree may
  /// have more targets than the `rows` that the workspace is for.
  int64_t head_rows_at_once(int64_t targets, int64_t rows) const;

  /// Whether the last block goes on after attention with only the rows that have a target.
  bool leaves_out_rows(int64_t rows, int64_t targets) const;

  /// The most that a micro-batch of `rows` rows takes from the workspace. The model runs in exactly
  /// this much, so the figure cannot be too low.
  double workspace_bytes(int64_t rows) const;
  /// What attention allocates beside that.
  double attention_bytes(int64_t rows) const;
  /// Both, the rotary tables, and the fixed buffers of a GPU's kernels and optimizer.
  double total_bytes(int64_t rows) const;

 private:
  int64_t head_rows_limit() const;

  TrainingSpec spec_;
  bool fused_on_gpu_;
};

}  // namespace twinstep::optimized
