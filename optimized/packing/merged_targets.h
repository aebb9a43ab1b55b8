#pragma once

#include "optimized/packing/micro_batch.h"

namespace twinstep::optimized {

/// A micro-batch's targets as the head takes them: in the order of their rows, and as one where
/// several documents ask the same of a shared row. A row with several labels comes once for each.
struct MergedTargets {
  MergedTargets() = default;
  explicit MergedTargets(const MicroBatch& batch);

  std::vector<int64_t> rows;
  std::vector<int64_t> ids;
  std::vector<float> weights;  // the sum of the documents'
  std::vector<Rollout> rollouts;

  std::vector<int64_t> distinct_rows;
  std::vector<int64_t> of_target;  // for each of the micro-batch's, its place among these
};

}  // namespace twinstep::optimized
