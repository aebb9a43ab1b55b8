#pragma once

#include "optimized/backend/gpu/device.h"

namespace twinstep::optimized::gpu {

/// The current GPU. Its work goes to the current stream.
std::unique_ptr<Device> make_cuda_device();

}  // namespace twinstep::optimized::gpu
