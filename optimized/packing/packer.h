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
  // The beginning that it shares with the item before it, where they are in tree order.
  int64_t shared = 0;
  double shared_cost = 0;
};

/// Deals a step's documents to the ranks so that their costs are even, then fills each rank's
/// micro-batches. In both, a shared beginning counts once. Every rank computes the same answer, so
/// none has to be told.
std::vector<std::vector<Pack>> pack_step(std::span<const PackItem> items, const BatchSpec& batch,
                                         int ranks);

}  // namespace twinstep::optimized
