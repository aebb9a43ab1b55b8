#pragma once

#include "harness/spec/assurance.h"

#include <span>

namespace twinstep {

constexpr const char* kStrictReason = "there is a warning, and --strict allows none";

/// The first few, and the number of the others.
std::string some_of(const std::vector<std::string>& names);

/// A line for each message, with the tensors that it is about.
std::vector<std::string> lines_of(std::span<const Warning> warnings);

}  // namespace twinstep
