#pragma once

#include "harness/spec/training_spec.h"

#include <span>
#include <vector>

namespace twinstep::optimized {

/// The documents of one micro-batch, as indices into the step's.
using Pack = std::vector<size_t>;

struct PackItem {
  int64_t length = 0;
  double cost = 0;  // the time it takes, in any unit
};

/// Deals a step's documents to the ranks so that their costs are even, then fills each rank's
/// micro-batches. Every rank computes the same answer, so none has to be told.
std::vector<std::vector<Pack>> pack_step(std::span<const PackItem> items, const BatchSpec& batch,
                                         int ranks);

}  // namespace twinstep::optimized
