#include "harness/judge/warnings.h"

#include "harness/judge/noise/allowance.h"
#include "reference/optimizers/optimizer.h"

#include <ATen/TensorOperators.h>

#include <algorithm>

namespace twinstep {
namespace {

// Of a true gradient's norm: where this much lies in elements that came out as zero, it
// underflowed.
constexpr double kLostShare = 0.5;

}  // namespace

void Warnings::see_update(const StepRecord& record, const TensorMap& weights,
                          const OptimizerSpec& optimizer) {
  // A gradient that is zero in theory is left with some rounding, which need not move anything.
  const double least = 16 * chain_roundoff(at::kFloat) * reference::global_norm(record.gradient);
  for (const auto& [name, weight] : weights) {
    History& history = tensors_[name];
    history.had_turn |= !record.observed.unstepped.contains(name);
    history.got_gradient |= !record.observed.without_gradient.contains(name);
    history.should_move |= record.group_of(name, optimizer).optimizer.lr > 0 &&
                           reference::l2_norm(record.gradient.at(name)) > least;
    history.moved |= distance(record.after.weights.at(name), weight) > 0;
    history.narrow = weight.element_size() == 2;
  }
}

void Warnings::see_gradient(const TensorMap& gradient, const TensorMap& truth,
                            Precision precision) {
  if (precision != Precision::fp16) return;  // the others reach down to 1e-38
  // Below this, a true gradient may be the fp64 rounding of one that is zero in theory.
  const double least = 0x1p-40 * reference::global_norm(truth);
  for (const auto& [name, tensor] : truth) {
    const double lost = reference::l2_norm(tensor * (gradient.at(name) == 0));
    if (!(lost > std::max(least, kLostShare * reference::l2_norm(tensor)))) continue;
    add({name, "its gradient underflowed to zero in fp16; scale the loss, or use bf16",
         Cause::underflow});
  }
}

void Warnings::add(const Warning& warning) {
  if (std::ranges::count(warnings_, warning) == 0) warnings_.push_back(warning);
}

std::vector<Warning> Warnings::all() const {
  std::vector<Warning> all = warnings_;
  for (const auto& [name, history] : tensors_) {
    if (cut_short_ && !history.had_turn) continue;
    if (!history.got_gradient) {
      all.push_back({name, "it is trainable, and got no gradient in any step", Cause::not_trained});
    } else if (history.should_move && !history.moved) {
      all.push_back({name,
                     history.narrow
                         ? "it never moves: each update is too small for its 16 bits; keep "
                           "such weights in fp32, or round stochastically"
                         : "it gets a gradient, and never moves",
                     Cause::not_trained});
    }
  }
  return all;
}

}  // namespace twinstep
