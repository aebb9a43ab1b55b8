#pragma once

#include "harness/spec/training_spec.h"

#include <ATen/core/Tensor.h>

namespace twinstep::optimized {

/// `dtype` where the processor has products in it, and else fp32, which gives the same sums.
at::ScalarType product_dtype(at::ScalarType dtype);

/// The library that `requested` stands for on this processor. The choice follows from its features
/// and never from a timing, so that a run repeats bit for bit. Throws RunError if it is not built.
MatmulLibrary choose_matmul(MatmulLibrary requested, at::ScalarType dtype);

/// out [m, n] in fp32 = or += a [m, k] @ b [k, n], on all threads.
void cpu_matmul(MatmulLibrary requested, const at::Tensor& out, const at::Tensor& a,
                const at::Tensor& b, bool accumulate);

/// Our own kernel, for sizes above zero. Its result does not depend on the number of threads.
/// Unless it accumulates, it adds any `bias` [n] to each row.
void highway_matmul(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                    bool accumulate, const float* bias = nullptr);

/// Defined in onednn_matmul.cpp, or in onednn_absent.cpp in a build without oneDNN.
bool has_onednn();
void onednn_matmul(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                   bool accumulate);

}  // namespace twinstep::optimized
