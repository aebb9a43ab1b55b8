#pragma once

// Our GPU kernels. They are compiled twice: by nvcc after cuda/layer.cuh, and for the test device
// by the host's compiler after emulated/layer.h. The first of these says what a layer provides.

#include "optimized/backend/gpu/kernels/activation.cuh"
#include "optimized/backend/gpu/kernels/cross_entropy.cuh"
#include "optimized/backend/gpu/kernels/heads.cuh"
#include "optimized/backend/gpu/kernels/lamb.cuh"
#include "optimized/backend/gpu/kernels/norm.cuh"
#include "optimized/backend/gpu/kernels/rows.cuh"

namespace twinstep::optimized::gpu {
namespace {

inline void run_any(const Launch& launch, Stream stream) {
  std::visit([&](const auto& arguments) { run(arguments, stream); }, launch);
}

}  // namespace
}  // namespace twinstep::optimized::gpu
