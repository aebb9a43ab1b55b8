#pragma once

#include "harness/input/data/data_spec.h"

#include <map>

namespace twinstep {

struct Lengths {
  std::map<int64_t, int64_t> counts;  // documents by length, after the overlong ones are cut
  DataReport report;
};

/// The lengths in `spec.path`: a data file, or a table of numbers with `length` and `count`.
Lengths read_lengths(const DataSpec& spec);

}  // namespace twinstep
