#include "reference/optimizers/algorithms.h"

#include <ATen/TensorOperators.h>

#include <algorithm>
#include <cmath>

namespace twinstep::reference {
namespace {

double rms(const at::Tensor& tensor) { return l2_norm(tensor) / std::sqrt(tensor.numel()); }

}  // namespace

TensorStep adafactor_step(const OptimizerSpec& spec, const StepInputs& in) {
  const auto& [beta2_decay, largest_rms, least_weight_rms] = spec.adafactor;
  // PyTorch keeps the variance from zero with a bound, and transformers by adding eps.
  const double bound = least_weight_rms ? spec.eps : 0;
  const at::Tensor squares = in.g.square() + (spec.eps - bound);

  TensorStep step;
  const double fresh = std::pow(in.t, beta2_decay);  // 1 - beta2
  const auto average = [&](const std::string& slot, const at::Tensor& now) {
    return step.slots[slot] = (1 - fresh) * in.slots.at(slot) + fresh * now;
  };
  at::Tensor variance;
  if (in.w.dim() < 2) {
    variance = average("v", squares);
  } else {  // of rank one: [rows, 1] times [1, columns]
    const at::Tensor rows = average("v_row", squares.mean(-1, /*keepdim=*/true));
    const at::Tensor columns = average("v_col", squares.mean(-2, /*keepdim=*/true));
    variance = rows / rows.mean(-2, /*keepdim=*/true).clamp_min(bound) * columns;
  }

  const at::Tensor u = in.g / variance.clamp_min(bound * bound).sqrt();
  const double rate = least_weight_rms ? std::max(*least_weight_rms, rms(in.w)) *
                                             std::min(in.lr, 1 / std::sqrt(in.t))
                                       : in.lr;
  step.change = -rate / std::max(1.0, rms(u) / largest_rms) * u - in.lr * in.decay * in.w;
  return step;
}

}  // namespace twinstep::reference
