#include "harness/judge/noise/allowance.h"

#include "reference/optimizers/optimizer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <cmath>

namespace twinstep {
namespace {

// In allowances.
constexpr double kNearMiss = 10;
constexpr double kFarMiss = 1e4;

// In fp64, on pieces that stay in the cache.
template <typename Term>
double sum_by_pieces(const at::Tensor& a, const at::Tensor& b, const Term& term) {
  constexpr int64_t kPiece = 1 << 18;
  const auto pieces = [](const at::Tensor& x) { return x.flatten().split(kPiece); };
  const auto wide = [](const at::Tensor& x) { return x.to(at::kCPU, at::kDouble); };
  const std::vector<at::Tensor> others = pieces(b.numel() == a.numel() ? b : b.expand_as(a));
  double sum = 0;
  size_t index = 0;
  for (const at::Tensor& piece : pieces(a))
    sum += term(wide(piece), wide(others[index++])).template item<double>();
  return sum;
}

}  // namespace

bool wants_sample(const Comparisons& comparisons, size_t taken, size_t most, size_t near_miss) {
  if (all_pass(comparisons)) return false;
  const double ratio = worst_of(comparisons)->ratio();
  return taken < (ratio < kNearMiss ? near_miss : ratio < kFarMiss ? most : 0);
}

double unit_roundoff(at::ScalarType dtype) {
  if (dtype == at::kBFloat16) return 0x1p-8;
  return dtype == at::kHalf ? 0x1p-11 : 0x1p-24;  // no subject is held to more than fp32
}

// An operation is a short chain, and its exponentials and roots are off by a few units themselves.
double chain_roundoff(at::ScalarType dtype) {
  return std::max(unit_roundoff(dtype), 16 * unit_roundoff(at::kFloat));
}

// The sum is replayed, because its error is systematic once it is large beside its terms. The
// second term is the random walk of a sum taken in another order.
double narrow_norm_error(const at::Tensor& tensor) {
  const auto replayed = at::linalg_vector_norm(tensor.to(at::kFloat)).item<double>();
  return narrow_norm_error(reference::l2_norm(tensor), replayed, tensor.numel());
}

double narrow_norm_error(double exact, double replayed, int64_t elements) {
  if (exact == 0) return 0;
  return kNoiseMultiple * std::abs(replayed / exact - 1) +
         unit_roundoff(at::kFloat) * std::sqrt(elements);
}

double distance(const at::Tensor& a, const at::Tensor& b) {
  return std::sqrt(sum_by_pieces(a, b, [](const at::Tensor& x, const at::Tensor& y) {
    const at::Tensor difference = x - y;
    return difference.dot(difference);
  }));
}

double distance(const TensorMap& a, const TensorMap& b) {
  double squares = 0;
  for (const auto& [name, tensor] : a) squares += std::pow(distance(tensor, b.at(name)), 2);
  return std::sqrt(squares);
}

double inner_product(const at::Tensor& a, const at::Tensor& b) {
  return sum_by_pieces(a, b, [](const at::Tensor& x, const at::Tensor& y) { return x.dot(y); });
}

}  // namespace twinstep
