#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

namespace twinstep {

/// The user's input is wrong (exit 2). The message names the file, the line or key, and the fix.
class InputError : public std::runtime_error {
 public:
  template <typename... Args>
  explicit InputError(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

/// The run could not finish (exit 4): a rank died, no such device, disk full.
class RunError : public std::runtime_error {
 public:
  template <typename... Args>
  explicit RunError(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

/// A rank died, stalled or threw. The message has its number.
class RankFailure : public RunError {
 public:
  using RunError::RunError;
};

/// The message of any exception, without the stack trace that LibTorch appends to its own.
std::string message_of(const std::exception& error);

}  // namespace twinstep
