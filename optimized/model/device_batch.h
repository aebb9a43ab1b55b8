#pragma once

#include "harness/spec/training_spec.h"
#include "optimized/model/workspace.h"
#include "optimized/packing/merged_targets.h"

namespace twinstep::optimized {

/// A micro-batch's arrays on the device, brought there by one copy that nothing waits for.
struct DeviceBatch {
  /// What the workspace has for each row, and beside that. A tree with far more targets or keys
  /// than rows gets memory of its own.
  static constexpr int64_t kBytesPerRow = 12 * sizeof(int64_t) + 8 * sizeof(float);
  static constexpr int64_t kFixedBytes = 2 * sizeof(int32_t);

  /// With `only_targets`, the head is given just the rows that have a target.
  DeviceBatch(const MicroBatch& batch, const MergedTargets& merged, bool only_targets,
              const TrainingSpec& spec, double loss_factor, Workspace& workspace, Backend& backend);

  at::Tensor tokens;
  at::Tensor positions;
  // The rows that add to an embedding's gradient, in the order of Kernels::add_rows.
  at::Tensor token_order;
  at::Tensor position_order;

  std::vector<Branch> branches;
  std::vector<PathGroup> groups;  // on a GPU

  at::Tensor wanted;  // with `only_targets`: the rows that have one
  /// Where each target's row is among those that the head is given. Undefined: they are just those.
  at::Tensor target_places;
  at::Tensor target_order;  // 0, 1, 2, ... if a row has several targets
  Targets targets;          // whose weights are those below, times the loss factor
  at::Tensor target_weights;
  at::Tensor losses;  // room for them
};

}  // namespace twinstep::optimized
