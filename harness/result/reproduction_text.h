#pragma once

#include "harness/result/reproduction.h"

namespace twinstep {

/// The story of each bug, or with `failures_only` of each that did not reproduce; then a table of
/// all. It has a column for the catches if more than one of `seeds` was tried.
std::string format_reproductions(const std::vector<Reproduction>& reproductions, int64_t seeds,
                                 bool failures_only);

}  // namespace twinstep
