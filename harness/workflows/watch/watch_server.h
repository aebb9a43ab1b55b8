#pragma once

#include <string_view>

namespace twinstep {

/// The first argument of this program when a watched run starts it as its judge.
inline constexpr std::string_view kServeWatch = "--serve-watch";

/// Answers each line of harness/python/twinstep/watching/judge.py, until its input ends.
void serve_watch();

}  // namespace twinstep
