#pragma once

// The CUDA back end. The build defines these in this folder's sources, or in cuda_absent.cpp.

#include "harness/spec/training_spec.h"
#include "optimized/backend/backend.h"

namespace twinstep::optimized {

struct CudaDevices {
  std::vector<std::string> names;
  std::string why_none;
};
CudaDevices find_cuda_devices();

/// Makes GPU `index` the current one. Of the spec it reads `fused_kernels`, `fused_optimizer` and
/// `deterministic`.
std::unique_ptr<Backend> make_cuda_backend(int index, const TrainingSpec& spec = {});

}  // namespace twinstep::optimized
