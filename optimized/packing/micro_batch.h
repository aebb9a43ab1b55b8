#pragma once

#include "harness/spec/document.h"
#include "harness/spec/training_spec.h"
#include "optimized/packing/packer.h"

namespace twinstep::optimized {

/// Documents laid end to end: the input of one forward and backward pass. It may be empty.
struct MicroBatch {
  std::vector<int64_t> tokens;     // [rows]
  std::vector<int64_t> positions;  // [rows], from 0 in each document
  /// [documents + 1]. Attention stays within rows [bounds[i], bounds[i + 1]).
  std::vector<int64_t> bounds{0};
  std::vector<int64_t> lengths;  // [documents], without padding

  std::vector<int64_t> target_rows;   // [targets]: row target_rows[i]
  std::vector<int64_t> target_ids;    //            predicts target_ids[i],
  std::vector<float> target_weights;  //            and its loss counts this much
  /// This micro-batch's share of what the step's summed loss is divided by.
  int64_t denominator = 0;

  bool last = false;  // of this rank's step
};

/// With `padded`, each document is followed by padding up to the length of the longest.
MicroBatch make_micro_batch(std::span<const Document> documents, const Pack& pack,
                            Weighting weighting, bool padded);

/// The documents that a micro-batch really trains on, read back from its rows and targets.
std::vector<Document> unpack(const MicroBatch& batch);

}  // namespace twinstep::optimized
