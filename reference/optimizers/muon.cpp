#include "reference/optimizers/algorithms.h"

#include <ATen/TensorOperators.h>

#include <algorithm>
#include <cmath>

namespace twinstep::reference {
namespace {

// Newton-Schulz: x <- a x + (b A + c A^2) x with A = x x^T, which moves every singular value of x
// near to 1. Trainers run it in bf16, and so does this unless it is asked for fp64.
at::Tensor orthogonalised(const OptimizerSpec& spec, const at::Tensor& matrix) {
  if (matrix.size(0) > matrix.size(1)) return orthogonalised(spec, matrix.t()).t();
  const auto& [a, b, c] = spec.muon.coefficients;
  at::Tensor x = matrix.dtype() == at::kDouble ? matrix : matrix.to(at::kBFloat16);
  x = x / std::max(l2_norm(x), spec.eps);
  for (int64_t i = 0; i < spec.muon.iterations; ++i) {
    const at::Tensor gram = x.mm(x.t());
    x = x.addmm(gram.addmm(gram, gram, b, c), x, a);
  }
  return x.to(matrix.dtype());
}

double rate_factor(MuonRate rate, double rows, double columns) {
  if (rate == MuonRate::match_rms_adamw) return 0.2 * std::sqrt(std::max(rows, columns));
  return std::sqrt(rate == MuonRate::original ? std::max(1.0, rows / columns) : rows / columns);
}

}  // namespace

TensorStep muon_step(const OptimizerSpec& spec, const StepInputs& in) {
  const double momentum = spec.momentum.factor;
  const at::Tensor m = momentum * in.slots.at("m") + (1 - momentum) * in.g;
  const at::Tensor ahead = spec.momentum.nesterov ? momentum * m + (1 - momentum) * in.g : m;
  const double factor = rate_factor(spec.muon.rate, static_cast<double>(in.w.size(0)),
                                    static_cast<double>(in.w.size(1)));
  return {.slots = {{"m", m}},
          .change = -in.lr * (factor * orthogonalised(spec, ahead) + in.decay * in.w)};
}

}  // namespace twinstep::reference
