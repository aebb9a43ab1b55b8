#pragma once

#include "harness/input/data/data_spec.h"
#include "harness/io/json.h"

namespace twinstep {

struct PackResult {
  DataReport data;
  int64_t max_length = 0;  // tokens in a row
  int64_t rows = 0;
  int64_t fewest_rows = 0;  // of any packing
  int64_t documents_per_step = 0;
  std::optional<int64_t> shared_tokens;  // repeated within a step; unknown from lengths alone
  std::vector<std::string> notices;
};

/// The "twinstep-pack/1" document.
Json pack_json(const PackResult& result);
std::string format_pack(const PackResult& result);

}  // namespace twinstep
