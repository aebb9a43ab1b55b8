#pragma once

// Measures our trainer's operations against the reference's, each from the trainer's own inputs.

#include "harness/spec/module_evidence.h"
#include "harness/spec/tap_point.h"
#include "harness/spec/training_spec.h"

namespace twinstep {

/// The rows of a part's matrices.
struct TappedRows {
  at::Tensor places;  // [2, rows] in fp64: each one's position in its document, and that's length
  at::Tensor ids;     // [rows]: the tokens; in the head, the targets
  /// The rows of each document. Empty if their positions do not count from 0, as the reference's
  /// do.
  std::vector<int64_t> documents;
  at::Tensor targets;  // the rows that have one; after attention the last block may have no others
  at::Tensor weights;  // in the head, [rows]: what the trainer means each target's loss to count
};

/// One part of the model in one micro-batch, on the host: the embeddings, a block, or the head.
struct TappedPart {
  size_t index = 0;  // in parameter_groups
  TappedRows rows;
  std::map<Point, at::Tensor> values;
  std::map<Point, at::Tensor> recomputed;
  std::map<Point, at::Tensor> gradients;
  std::map<Point, at::Tensor> gradients_afterwards;  // of those that must outlast their use
  TensorMap weights;
  TensorMap added;   // to each parameter's gradient
  double total = 0;  // the norm of all those gradients afterwards
};

struct PartMeasures {
  std::vector<ModuleMeasure> forward;
  std::vector<ModuleMeasure> backward;  // in the order in which backward runs
};

PartMeasures measure_part(const TrainingSpec& spec, const TappedPart& part);

/// [3, targets] for a part of the head. Over any targets, the sum of row 0 over that of row 1 is
/// their real weight over the meant one. Row 2 counts the logits that this averages over.
at::Tensor read_target_weights(const TrainingSpec& spec, const TappedPart& head);

}  // namespace twinstep
