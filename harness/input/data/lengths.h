#pragma once

#include "harness/input/data/data_spec.h"
#include "harness/spec/document.h"

#include <functional>
#include <map>

namespace twinstep {

struct Lengths {
  std::map<int64_t, int64_t> counts;  // documents by length, after the overlong ones are cut
  DataReport report;
};

/// The lengths in `spec.path`: a data file, or a table of numbers with `length` and `count`.
/// `visit` sees each document of a data file.
Lengths read_lengths(const DataSpec& spec, const std::function<void(const Document&)>& visit = {});

}  // namespace twinstep
