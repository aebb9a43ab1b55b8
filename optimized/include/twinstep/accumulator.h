#pragma once

#include <twinstep/packer.h>
#include <twinstep/zero_lamb.h>

#include <functional>

namespace twinstep {

/// Sums a step's gradient in fp32 over micro-batches and ranks. It is divided once, by the targets
/// of all of them, so the result does not depend on how the step was split.
class Accumulator {
 public:
  /// Returns the *sum* of the losses of a micro-batch's targets, as a scalar with its graph.
  using SummedLoss = std::function<at::Tensor(const PackedBatch&)>;

  explicit Accumulator(ZeroLamb& optimizer) : optimizer_(optimizer) {}

  /// Runs forward and backward on each micro-batch that has a target, and leaves the gradient with
  /// the optimizer in place of any earlier one; `grad()` of the parameters stays untouched.
  /// Returns the mean loss over all ranks' targets, or nothing if there is none.
  /// Collective, but ranks may have different numbers of micro-batches.
  std::optional<double> run(std::span<const PackedBatch> batches, const SummedLoss& summed_loss);

 private:
  ZeroLamb& optimizer_;
};

}  // namespace twinstep
