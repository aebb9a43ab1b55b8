#pragma once

#include "optimized/backend/step_math.h"

#include <cuda_runtime_api.h>
#include <library_types.h>

namespace twinstep::optimized {

/// Queues one pass over `count` chunks of any number of tensors, as one kernel with a block for
/// each chunk. `chunks` and `sums` are on the device. `working` is CUDA_R_32F, _16BF or _16F.
cudaError_t launch_step_pass(Pass pass, const StepSlice* chunks, int count,
                             const StepCoefficients& coefficients, cudaDataType working,
                             SquaredNorms* sums, cudaStream_t stream);

}  // namespace twinstep::optimized
