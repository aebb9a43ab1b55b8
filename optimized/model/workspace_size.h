#pragma once

#include "harness/spec/model_spec.h"
#include "harness/spec/precision.h"

namespace twinstep::optimized {

/// The logits are made in equal chunks of this many rows, and never all exist at once.
int64_t head_rows_at_once(int64_t targets, int64_t vocab_size);

/// The most that a micro-batch of `rows` rows takes from the workspace. The model runs in exactly
/// this much, so the figure that `memory` reports cannot be too low. For a mixture of experts it is
/// an estimate: the experts that a token meets count as one MLP.
double workspace_bytes(const ModelSpec& model, Precision precision, bool recompute, int64_t rows);

}  // namespace twinstep::optimized
