#pragma once

#include "harness/result/pack_result.h"

namespace twinstep {

struct PackRequest {
  DataSpec data;  // its `max_length` is the length of a row
};

/// Packs a data file, or a CSV of lengths and their counts, by best fit.
PackResult count_packed_rows(const PackRequest& request);

}  // namespace twinstep
