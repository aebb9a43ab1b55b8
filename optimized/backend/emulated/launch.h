#pragma once

#include "optimized/backend/gpu/kernels/launches.h"

namespace twinstep::optimized::gpu {

/// Runs one of our GPU kernels, to its end, on the calling thread.
void launch_on_host(const Launch& launch);

}  // namespace twinstep::optimized::gpu
