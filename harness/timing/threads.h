#pragma once

namespace twinstep {

/// The cores that this process may use: its affinity, within its container's quota and
/// OMP_THREAD_LIMIT.
int usable_cores();

/// Sets the threads of LibTorch and our kernels, to no more than OpenMP will give. oneDNN divides a
/// product among those that were asked for, and leaves out the share of any that is missing.
void use_threads(int threads);

/// Puts this process's OpenMP threads to sleep. After their work they spin for up to 200 ms, which
/// would take cores from the trainer that is timed next.
void rest_threads();

}  // namespace twinstep
