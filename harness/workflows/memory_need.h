#pragma once

// Refusing work that cannot fit, before the kernel kills it.

#include <string>

namespace twinstep {

/// Throws RunError, with the estimate, if `what` cannot fit this machine.
void require_memory(double bytes, const std::string& what, const std::string& remedy);

}  // namespace twinstep
