#pragma once

// What all allowances are made of (docs/verdict.md):  allowed = kNoiseMultiple * noise + floor.
// The noise is measured: how far the reference at the subject's precision is from itself in fp64.
// The floor follows from the number formats, since one sample of noise can be near zero by chance.

#include "harness/io/tensor_map.h"

namespace twinstep {

inline constexpr double kNoiseMultiple = 4;

/// The largest relative error of one rounding to this format.
double unit_roundoff(at::ScalarType dtype);

/// The relative error of a short chain of fp32 operations whose result is rounded to `dtype`.
double chain_roundoff(at::ScalarType dtype);

/// How far off, relatively, an fp32 norm of this tensor may be when it is summed as PyTorch sums.
double narrow_norm_error(const at::Tensor& tensor);

/// |a - b|, and <a, b>, in fp64.
double distance(const at::Tensor& a, const at::Tensor& b);
double inner_product(const at::Tensor& a, const at::Tensor& b);
/// Over all the tensors of `a`.
double distance(const TensorMap& a, const TensorMap& b);

}  // namespace twinstep
