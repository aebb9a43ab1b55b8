#pragma once

// What allowances are made of (docs/how-it-works.md):  allowed = kNoiseMultiple * noise + floor.
// The noise is measured: how far the reference at the subject's precision is from itself in fp64.
// The floor follows from the number formats, since one sample of noise can be near zero by chance.

#include "harness/io/tensor_map.h"
#include "harness/spec/comparison.h"

namespace twinstep {

/// Chosen: with it, sweeps of correct runs come near the allowance and stay within it.
inline constexpr double kNoiseMultiple = 4;
/// Noise points every way, so at most this share of it is taken to lie along the truth.
/// It is one direction's share among 16, and any tensor has more directions.
inline constexpr double kNoiseAlongTruth = 0.25;

/// Whether to ask for another sample of the noise after `taken`. It can only widen an allowance, so
/// a pass needs none, and a failure far beyond its allowance none either. Any other failure gets up
/// to `most`, and a narrow one up to `near_miss`.
bool wants_sample(const Comparisons& comparisons, size_t taken, size_t most, size_t near_miss);

/// The largest relative error of one rounding to this format.
double unit_roundoff(at::ScalarType dtype);

/// The relative error of a short chain of fp32 operations whose result is rounded to `dtype`.
double chain_roundoff(at::ScalarType dtype);

/// How far off, relatively, an fp32 norm of this tensor may be when it is summed as PyTorch sums.
double narrow_norm_error(const at::Tensor& tensor);
/// The same, from the tensor's true norm and the one that PyTorch finds.
double narrow_norm_error(double exact, double replayed, int64_t elements);

/// |a - b|, and <a, b>, in fp64.
double distance(const at::Tensor& a, const at::Tensor& b);
double inner_product(const at::Tensor& a, const at::Tensor& b);
/// Over all the tensors of `a`.
double distance(const TensorMap& a, const TensorMap& b);

}  // namespace twinstep
