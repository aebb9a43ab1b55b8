#include "optimized/backend/cuda/launch.h"

#include "optimized/backend/cuda/layer.cuh"
#include "optimized/backend/gpu/kernels/all.cuh"

namespace twinstep::optimized::gpu {

cudaError_t launch_on_gpu(const Launch& launch, cudaStream_t stream) {
  run_any(launch, stream);
  return cudaGetLastError();
}

}  // namespace twinstep::optimized::gpu
