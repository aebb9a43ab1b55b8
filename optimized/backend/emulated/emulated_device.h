#pragma once

#include "optimized/backend/gpu/device.h"

namespace twinstep::optimized::emulated {

/// Gives a flat buffer on the device, as LibTorch's allocator does to its own operators.
using Allocator = std::function<at::Tensor(int64_t size, at::ScalarType dtype)>;

/// Runs our kernels on the host. cuBLAS and flash attention have stand-ins, which take the same
/// arguments, refuse what those refuse, and allocate what those allocate. Each kernel that a GPU
/// would launch is a span named `kLaunch`.
std::unique_ptr<gpu::Device> make_device(Allocator allocator);

constexpr const char* kLaunch = "launch";

}  // namespace twinstep::optimized::emulated
