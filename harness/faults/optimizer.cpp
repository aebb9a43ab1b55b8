#include "harness/faults/fault.h"
#include "optimized/model/layout.h"

namespace twinstep::faults {
namespace {

class TrustRatioOnFlatPartition final : public ZeroOptimizer {
  using ZeroOptimizer::ZeroOptimizer;

  void advance_split_tensors(const UpdateRule&) override {}

  void advance_whole_tensors(size_t bucket, const UpdateRule& rule) override {
    SquaredNorms flat;
    for (const auto& [w, u] : kernels().advance_moments(slices_of(bucket), rule.coefficients())) {
      flat = {flat.w + w, flat.u + u};
    }
    for (StepSlice& slice : slices_of(bucket)) slice.step_size = rule.step_size(flat, slice.decay);
  }
};

void zero_norm_freezes_tensor(Assembly& assembly) {
  assembly.parts.update_rule = [spec = assembly.spec.optimizer](auto... scalars) {
    return UpdateRule(spec, scalars..., [](const SquaredNorms& norms) {
      return norms.u == 0 ? 1 : std::sqrt(norms.w / norms.u);
    });
  };
}

void bias_correction_outside_ratio(Assembly& assembly) {
  OptimizerSpec spec = assembly.spec.optimizer;
  if (spec.variant != LambVariant::optax) return;
  spec.variant = LambVariant::colossalai;  // which corrects the rate, and not the moments
  assembly.parts.update_rule = [spec](auto... scalars) { return UpdateRule(spec, scalars...); };
}

void decay_on_norms_and_biases(Assembly& assembly) {
  OptimizerSpec one_group = assembly.spec.optimizer;
  one_group.no_decay.clear();
  assembly.parts.optimizer = [one_group](const Partition& partition, const StateSource& source) {
    return std::make_unique<ZeroOptimizer>(partition, one_group, source);
  };
}

void schedule_advances_on_skipped_step(Assembly& assembly) {
  wrap(assembly.parts.schedule, [](auto& schedule, Progress progress) {
    progress.updates = progress.steps;
    return schedule(progress);
  });
}

class TiedWeightTwiceInNorm final : public ZeroOptimizer {
  using ZeroOptimizer::ZeroOptimizer;

  // A tied head adds the token embedding to the norm again. That is the first tensor of bucket 0.
  double gradient_norm() override {
    constexpr size_t kBucket = ModelLayout::kEmbeddingBucket;
    const std::vector<Slice>& own = partition().own_slices(kBucket);
    const bool holds_it =
        !own.empty() && own[0].parameter == partition().plan.parameters(kBucket).data();
    const double head = kernels().gradient_squares(slices_of(kBucket).first(holds_it ? 1 : 0));
    return std::sqrt(sum_over_shards({own_gradient_squares() + head})[0]);
  }
};

void tied_weight_twice_in_norm(Assembly& assembly) {
  if (assembly.spec.model.tied_head) use_optimizer<TiedWeightTwiceInNorm>(assembly);
}

class UninitialisedShardPadding final : public ZeroOptimizer {
  using ZeroOptimizer::ZeroOptimizer;

  // Each shard is copied to memory of its padded size, and read whole. As with a caching allocator,
  // every bucket gets the same block, so its padding holds what an earlier one left there.
  double gradient_norm() override {
    if (!block_.defined()) {  // fresh pages are zero
      block_ = gradients().piece(0).new_zeros({partition().plan.largest_piece()});
    }
    double squares = 0;
    for (size_t bucket = 0; bucket < partition().plan.buckets(); ++bucket) {
      int64_t used = 0;
      for (const StepSlice& slice : slices_of(bucket)) used += slice.size;
      const at::Tensor& shard = gradients().piece(bucket);
      const at::Tensor padded = block_.narrow(0, 0, shard.numel());
      padded.narrow(0, 0, used).copy_(shard.narrow(0, 0, used));
      squares += padded.to(at::kDouble).square().sum().item<double>();
    }
    return std::sqrt(sum_over_shards({squares})[0]);
  }

  at::Tensor block_;
};

}  // namespace

std::vector<Fault> optimizer_faults() {
  return {{"trust-ratio-on-flat-partition", use_optimizer<TrustRatioOnFlatPartition>},
          {"zero-norm-freezes-tensor", zero_norm_freezes_tensor},
          {"bias-correction-outside-ratio", bias_correction_outside_ratio},
          {"decay-on-norms-and-biases", decay_on_norms_and_biases},
          {"schedule-advances-on-skipped-step", schedule_advances_on_skipped_step},
          {"tied-weight-twice-in-norm", tied_weight_twice_in_norm},
          {"uninitialised-shard-padding", use_optimizer<UninitialisedShardPadding>}};
}

}  // namespace twinstep::faults
