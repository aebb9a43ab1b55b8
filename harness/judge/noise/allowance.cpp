#include "harness/judge/noise/allowance.h"

#include "reference/optimizers/optimizer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <cmath>

namespace twinstep {

double unit_roundoff(at::ScalarType dtype) {
  if (dtype == at::kBFloat16) return 0x1p-8;
  return dtype == at::kHalf ? 0x1p-11 : 0x1p-24;  // no subject is held to more than fp32
}

double chain_roundoff(at::ScalarType dtype) {
  return std::max(unit_roundoff(dtype), 16 * unit_roundoff(at::kFloat));
}

// The sum is replayed, because its error is systematic once it is large beside its terms. The
// second term is the random walk of a sum taken in another order.
double narrow_norm_error(const at::Tensor& tensor) {
  const double exact = reference::l2_norm(tensor);
  if (exact == 0) return 0;
  const auto replayed = at::linalg_vector_norm(tensor.to(at::kFloat)).item<double>();
  return kNoiseMultiple * std::abs(replayed / exact - 1) +
         unit_roundoff(at::kFloat) * std::sqrt(tensor.numel());
}

double distance(const at::Tensor& a, const at::Tensor& b) {
  return reference::l2_norm(a.to(at::kCPU, at::kDouble) - b.to(at::kCPU, at::kDouble));
}

double distance(const TensorMap& a, const TensorMap& b) {
  double squares = 0;
  for (const auto& [name, tensor] : a) squares += std::pow(distance(tensor, b.at(name)), 2);
  return std::sqrt(squares);
}

double inner_product(const at::Tensor& a, const at::Tensor& b) {
  const auto flat = [](const at::Tensor& tensor) {
    return tensor.to(at::kCPU, at::kDouble).flatten();
  };
  return flat(a).dot(flat(b)).item<double>();
}

}  // namespace twinstep
