#pragma once

#include "harness/spec/model_spec.h"
#include "optimized/model/workspace.h"
#include "optimized/packing/micro_batch.h"

namespace twinstep::optimized {

/// A micro-batch's arrays in the workspace, brought there by one copy that nothing waits for.
struct DeviceBatch {
  /// The most that it takes for each row, and beside that.
  static constexpr int64_t kBytesPerRow = 6 * sizeof(int64_t) + 3 * sizeof(float);
  static constexpr int64_t kFixedBytes = sizeof(int32_t);

  DeviceBatch(const MicroBatch& batch, const ModelSpec& model, double loss_factor,
              Workspace& workspace, Backend& backend);

  at::Tensor tokens;
  at::Tensor positions;
  // The rows that add to an embedding's gradient, in the order of Kernels::add_rows.
  at::Tensor token_order;
  at::Tensor position_order;
  at::Tensor target_rows;
  at::Tensor target_ids;
  at::Tensor target_weights;
  at::Tensor gradient_weights;  // those times the loss factor
  at::Tensor bounds;            // in int32
};

}  // namespace twinstep::optimized
