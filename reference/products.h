#pragma once

#include <ATen/core/Tensor.h>

namespace twinstep::reference {

/// a @ b, of two matrices or two stacks of them. Autograd can differentiate it.
at::Tensor matrix_product(const at::Tensor& a, const at::Tensor& b);

/// What large products in fp32 and fp64 run on, on the CPU: "openblas" or "libtorch".
std::string product_library();

}  // namespace twinstep::reference
