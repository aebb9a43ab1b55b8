#pragma once

#include "harness/spec/comparison.h"

namespace twinstep {

/// One sentence on how to narrow this failure down. It may be empty.
std::string what_to_try_next(const Comparison& failure);

}  // namespace twinstep
