#pragma once

// The system calls of x86-64 Linux that name a file, and what each does with it.

#include "harness/io/process/protection/view.h"

#include <map>

namespace twinstep {

inline constexpr int kNoArgument = -1;

/// The positions of a file's arguments in a call.
struct Operand {
  Use use = Use::read;
  int folder = kNoArgument;  // a descriptor; without a path, that of the file itself
  int path = kNoArgument;
  int flags = kNoArgument;
  bool follows = true;  // a symbolic link at the path's end, unless the flags say otherwise
};

/// By their numbers. Renames and links have two operands.
const std::map<int64_t, std::vector<Operand>>& calls_on_files();

/// Those that reach files in ways that cannot be followed, with the error that they give instead.
const std::map<int64_t, int>& refused_calls();

/// The last of Linux 6.7. Later ones fail as on that kernel, since they may name a file.
inline constexpr int64_t kLastKnownCall = 456;

}  // namespace twinstep
