#pragma once

namespace twinstep {

/// The cores that this process may use: its affinity, within its container's quota.
int usable_cores();

/// Puts this process's OpenMP threads to sleep. After their work they spin for up to 200 ms, which
/// would take cores from the trainer that is timed next.
void rest_threads();

}  // namespace twinstep
