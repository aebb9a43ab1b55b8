#pragma once

#include "harness/spec/document.h"
#include "harness/spec/training_spec.h"
#include "optimized/backend/surrogate.h"
#include "optimized/packing/packer.h"

#include <functional>
#include <memory>

namespace twinstep::optimized {

/// Documents laid end to end: the input of one forward and backward pass. It may be empty.
struct MicroBatch {
  std::vector<int64_t> tokens;     // [rows]
  std::vector<int64_t> positions;  // [rows], from 0 in each document
  /// [documents + 1] and [documents]. Document i is the first shared[i] tokens of the one before
  /// it, and then the rows [bounds[i], bounds[i + 1]). backend/branch.h has a picture.
  std::vector<int64_t> bounds{0};
  std::vector<int64_t> shared;
  std::vector<int64_t> lengths;  // [documents], whole and without padding

  std::vector<int64_t> target_bounds{0};  // [documents + 1], in the next four
  std::vector<int64_t> target_rows;       // [targets]: row target_rows[i]
  std::vector<int64_t> target_ids;        //            predicts target_ids[i],
  std::vector<float> target_weights;      //            and its loss counts this much
  std::vector<Rollout> rollouts;          // [targets] under `policy_gradient`
  /// This micro-batch's share of what the step's summed loss is divided by.
  int64_t denominator = 0;

  bool last = false;  // of this rank's step
  /// If it is set, the model waits for the device and leaves each target's loss here.
  std::shared_ptr<std::vector<float>> losses;
};

/// Without `batch.packing`, each document is followed by padding up to the length of the longest.
MicroBatch make_micro_batch(std::span<const Document> documents, const Pack& pack,
                            const ObjectiveSpec& objective, const BatchSpec& batch);

/// Shows `visit` each document's index and all its rows, in order.
void for_each_path(const MicroBatch& batch,
                   const std::function<void(size_t, const std::vector<int64_t>&)>& visit);

/// The documents that a micro-batch really trains on, read back from its rows and targets.
std::vector<Document> unpack(const MicroBatch& batch, const ObjectiveSpec& objective);

}  // namespace twinstep::optimized
