#pragma once

// Measures our trainer's operations against the reference's, each from the trainer's own inputs.

#include "harness/spec/module_evidence.h"
#include "harness/spec/tap_point.h"
#include "harness/spec/training_spec.h"

namespace twinstep {

struct TappedDocument {
  at::Tensor rows;
  int64_t shared = 0;  // so many of them are an earlier document's too
};

/// The rows of a part's matrices.
struct TappedRows {
  at::Tensor places;  // [2, rows] in fp64: each one's position in its document, and that's length
  at::Tensor ids;     // [rows]: the tokens; in the head, the targets
  /// Empty if their positions do not count from 0, as the reference's do.
  std::vector<TappedDocument> documents;
  at::Tensor targets;   // the rows that have one; after attention the last block may have no others
  at::Tensor weights;   // in the head, [rows]: what the trainer means each target's loss to count
  at::Tensor rollouts;  // in the head, as in reference::Targets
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

}  // namespace twinstep
