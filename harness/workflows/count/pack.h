#pragma once

#include "harness/result/pack_result.h"
#include "harness/spec/training_spec.h"

namespace twinstep {

struct PackRequest {
  DataSpec data;                              // its `max_length` is the length of a row
  int64_t documents = BatchSpec().documents;  // of a step, within which prefixes are shared
};

/// Packs a data file, or a CSV of lengths and their counts, by best fit.
PackResult count_packed_rows(const PackRequest& request);

}  // namespace twinstep
