#include "harness/faults/fault.h"
#include "optimized/model/layout.h"

namespace twinstep::faults {
namespace {

void loss_factor(Assembly& assembly) {
  assembly.parts.loss_weights = [factor = 1 + assembly.size](auto&, auto&) {
    return LossWeights{.backward = factor, .logged = factor};
  };
}

void gradient_factor(Assembly& assembly) {
  assembly.parts.loss_weights = [factor = 1 + assembly.size](auto&, auto&) {
    return LossWeights{.backward = factor};
  };
}

class OneTensorScaled final : public ZeroOptimizer {
 public:
  OneTensorScaled(const Partition& partition, const OptimizerSpec& spec, const StateSource& source,
                  double factor)
      : ZeroOptimizer(partition, spec, source), factor_(factor) {}

  // The tensor is the last of the first block.
  double gradient_norm() override {
    const size_t bucket = ModelLayout::block_bucket(0);
    for (const Slice& slice : partition().own_slices(bucket)) {
      if (slice.parameter != &partition().plan.parameters(bucket).back()) continue;
      gradients().piece(bucket).narrow(0, slice.in_piece, slice.size).mul_(factor_);
    }
    return ZeroOptimizer::gradient_norm();
  }

 private:
  double factor_;
};

void tensor_factor(Assembly& assembly) {
  assembly.parts.optimizer = [spec = assembly.spec.optimizer, factor = 1 + assembly.size](
                                 const Partition& partition, const StateSource& source) {
    return std::make_unique<OneTensorScaled>(partition, spec, source, factor);
  };
}

void update_factor(Assembly& assembly) {
  wrap(assembly.parts.update_rule,
       [factor = 1 + assembly.size](auto& rule, int64_t update, double rate, auto... rest) {
         return rule(update, rate * factor, rest...);
       });
}

}  // namespace

std::vector<Fault> probes() {
  return {{"loss-factor", loss_factor},
          {"gradient-factor", gradient_factor},
          {"tensor-factor", tensor_factor},
          {"update-factor", update_factor}};
}

}  // namespace twinstep::faults
