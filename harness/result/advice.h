#pragma once

#include "harness/spec/assurance.h"

namespace twinstep {

/// One sentence on how to narrow this failure down. It may be empty.
std::string what_to_try_next(const Comparison& failure);

/// The flags that keep a part from being taken as written.
const char* flags_that_define(TrainerPart part);

}  // namespace twinstep
