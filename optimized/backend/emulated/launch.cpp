#include "optimized/backend/emulated/launch.h"

#include "optimized/backend/emulated/layer.h"
#include "optimized/backend/gpu/kernels/all.cuh"

namespace twinstep::optimized::gpu {

void launch_on_host(const Launch& launch) { run_any(launch, {}); }

}  // namespace twinstep::optimized::gpu
