#pragma once

// Standard output and error. A closed pipe or a full disk behind them stops no work.

#include <fmt/format.h>

#include <cstdio>

namespace twinstep {

/// Call it before any file is opened.
void guard_standard_streams();

/// Whether all that was printed to stdout has been written. If not, it says so on stderr.
bool flush_stdout();

template <typename... Args>
void print_out(fmt::format_string<Args...> format, Args&&... args) {
  const std::string text = fmt::format(format, std::forward<Args>(args)...);
  std::fwrite(text.data(), 1, text.size(), stdout);
}

template <typename... Args>
void print_error(fmt::format_string<Args...> format, Args&&... args) {
  const std::string text = fmt::format(format, std::forward<Args>(args)...);
  std::fwrite(text.data(), 1, text.size(), stderr);
}

}  // namespace twinstep
