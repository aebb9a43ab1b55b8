#pragma once

// The CUDA back end. The build defines these in this folder's sources, or in cuda_absent.cpp.

#include "optimized/backend/backend.h"

namespace twinstep::optimized {

struct CudaDevices {
  std::vector<std::string> names;
  std::string why_none;
};
CudaDevices find_cuda_devices();

/// Makes GPU `index` the current one.
std::unique_ptr<Backend> make_cuda_backend(int index);

}  // namespace twinstep::optimized
