#pragma once

// What the kernel enforces on a protected command and on all that it starts. Neither can be undone.
// Both throw std::system_error.

#include "harness/io/process/protection/view.h"

namespace twinstep {

/// With seccomp: each call that names a file stops for the tracer. Without a tracer it fails.
void stop_at_calls_on_files();

/// With Landlock, where the kernel has it (Linux 5.19): a write anywhere else is refused. So a
/// write that the tracer misses is an error for the command, and no loss for the user.
void allow_writes_only_in(const std::vector<View::Writable>& places);

}  // namespace twinstep
