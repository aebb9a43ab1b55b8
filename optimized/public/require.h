#pragma once

#include <fmt/format.h>

#include <stdexcept>

namespace twinstep {

/// How the public classes refuse their arguments.
template <typename... Args>
void require(bool holds, fmt::format_string<Args...> format, Args&&... args) {
  if (!holds) throw std::invalid_argument(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace twinstep
