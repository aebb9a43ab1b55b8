#pragma once

#include "optimized/backend/gpu/kernels/launches.h"

#include <cuda_runtime_api.h>

namespace twinstep::optimized::gpu {

/// Queues one of our kernels.
cudaError_t launch_on_gpu(const Launch& launch, cudaStream_t stream);

}  // namespace twinstep::optimized::gpu
