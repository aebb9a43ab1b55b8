#include "optimized/zero/resident_optimizer.h"

#include <cmath>

namespace twinstep::optimized {
namespace {

class ResidentOptimizer final : public ZeroOptimizer {
 public:
  ResidentOptimizer(const Partition& partition, const OptimizerSpec& spec,
                    const StateSource& source)
      : ZeroOptimizer(partition, spec, source) {
    // The split tensors come first, in the same places on every rank, so that one all-reduce sums
    // their norms. Those that this rank has no part of are empty.
    std::vector<StepSlice> slices(partition.plan.split_tensors());
    for (size_t bucket = 0; bucket < partition.plan.buckets(); ++bucket) {
      for (size_t i = 0; i < slices_of(bucket).size(); ++i) {
        const std::optional<size_t> split = partition.own_slices(bucket)[i].split_index;
        (split ? slices[*split] : slices.emplace_back()) = slices_of(bucket)[i];
      }
    }
    table_ = kernels().make_resident(slices, partition.precision);
  }

  double gradient_norm() override {
    const at::Tensor squares = table_->gradient_squares();
    if (partition().plan.shards() > 1) partition().group.sum_on_device(squares);
    return std::sqrt(squares.item<double>());
  }

  void step(const UpdateRule& rule) override {
    const std::optional<TrustRule> trust = rule.trust_rule();
    if (!trust) return ZeroOptimizer::step(rule);
    const ShardPlan& plan = partition().plan;
    const at::Tensor norms = table_->advance_moments(rule.coefficients());
    if (plan.split_tensors() > 0) {
      partition().group.sum_on_device(norms.narrow(0, 0, plan.split_tensors()).flatten());
    }
    table_->apply(*trust);
    for (size_t bucket = 0; bucket < plan.buckets(); ++bucket) working_weights().publish(bucket);
    working_weights().await_published();
  }

 private:
  std::unique_ptr<ResidentStep> table_;
};

}  // namespace

std::unique_ptr<ZeroOptimizer> make_optimizer(const Partition& partition, const OptimizerSpec& spec,
                                              const StateSource& source) {
  if (partition.backend.step_kernels(partition.state_place).can_be_resident()) {
    return std::make_unique<ResidentOptimizer>(partition, spec, source);
  }
  return std::make_unique<ZeroOptimizer>(partition, spec, source);
}

}  // namespace twinstep::optimized
