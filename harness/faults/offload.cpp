#include "harness/faults/fault.h"
#include "optimized/model/layout.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>

namespace twinstep::faults {
namespace {

// Sums values over the shards from where the optimizer's state is, which with offload is the host.
std::vector<double> sum_where_the_state_is(const Partition& partition, std::vector<double> values) {
  if (partition.plan.shards() == 1 || values.empty()) return values;
  const at::Tensor buffer =
      partition.backend.allocate(std::ssize(values), at::kDouble, partition.state_place);
  partition.backend.compute().wait(partition.group.all_reduce(buffer.copy_(at::tensor(values))));
  const at::Tensor sums = buffer.cpu();
  std::copy_n(sums.const_data_ptr<double>(), values.size(), values.begin());
  return values;
}

class LambHostNorm final : public ZeroOptimizer {
  using ZeroOptimizer::ZeroOptimizer;

  std::vector<double> sum_split_norms(std::vector<double> squares) override {
    return sum_where_the_state_is(partition(), std::move(squares));
  }
};

void lamb_host_norm_on_device_group(Assembly& assembly) {
  if (assembly.spec.optimizer.algorithm == Algorithm::lamb) use_optimizer<LambHostNorm>(assembly);
}

class HostGradientNorm final : public ZeroOptimizer {
  using ZeroOptimizer::ZeroOptimizer;

  double gradient_norm() override {
    return std::sqrt(sum_where_the_state_is(partition(), {own_gradient_squares()})[0]);
  }
};

void cpu_norm_handed_to_nccl(Assembly& assembly) {
  if (assembly.spec.optimizer.clip_norm) use_optimizer<HostGradientNorm>(assembly);
}

/// Gradients that stay on the device: the host's sums get nothing from them.
class NeverCopied final : public GradientStore {
 public:
  explicit NeverCopied(GradientStore& host_sums) : host_sums_(host_sums) {}

  at::Tensor open(size_t bucket) override { return at::zeros_like(host_sums_.open(bucket)); }
  void close(size_t bucket) override { host_sums_.close(bucket); }

 private:
  GradientStore& host_sums_;
};

// The first micro-batch is copied to the host, and the last is added to that copy.
void offload_drops_microbatches(Assembly& assembly) {
  if (!assembly.spec.zero.offload) return;
  wrap(assembly.parts.model,
       [first = true](auto& forward_backward, const MicroBatch& batch, double factor,
                      WeightStore& weights, GradientStore& gradients) mutable {
         NeverCopied stranded(gradients);
         const bool arrives = std::exchange(first, batch.last) || batch.last;
         return forward_backward(batch, factor, weights, arrives ? gradients : stranded);
       });
}

class WeightCopyNotAwaited final : public ZeroOptimizer {
  using ZeroOptimizer::ZeroOptimizer;

  EventPtr apply(size_t bucket) override {
    ZeroOptimizer::apply(bucket);  // drops the event of the copy's arrival
    return partition().backend.compute().record();
  }
};

/// The blocks keep the weights that they were first given, and never ask, and so wait, again.
struct KeptWeights final : WeightStore {
  void prefetch(size_t /*bucket*/) override {}
  at::Tensor acquire(size_t bucket) override {
    const bool is_block = bucket != ModelLayout::kEmbeddingBucket && bucket <= blocks;
    if (!is_block || !kept.contains(bucket)) kept[bucket] = store->acquire(bucket);
    return kept[bucket];
  }

  size_t blocks = 0;
  WeightStore* store = nullptr;
  std::map<size_t, at::Tensor> kept;
};

void block_reads_weights_before_update(Assembly& assembly) {
  if (assembly.spec.zero.stage == 3) return;  // where no rank could keep them
  const auto kept = std::make_shared<KeptWeights>();
  kept->blocks = assembly.spec.model.layers.size();
  wrap(assembly.parts.model, [kept](auto& forward_backward, const MicroBatch& batch, double factor,
                                    WeightStore& weights, GradientStore& gradients) {
    kept->store = &weights;
    return forward_backward(batch, factor, *kept, gradients);
  });
}

class FlagReadBeforeReduce final : public ZeroOptimizer {
  using ZeroOptimizer::ZeroOptimizer;

  double gradient_norm() override {
    const double own = own_gradient_squares();
    Backend& backend = partition().backend;
    const at::Tensor flag = backend.allocate(1, at::kFloat, Place::device);
    // The copy to the host wins its race with the all-reduce.
    const bool overflowed = flag.fill_(std::isfinite(own) ? 0 : 1).item<float>() > 0;
    backend.compute().wait(partition().group.all_reduce(flag));

    const double norm = std::sqrt(sum_over_shards({overflowed ? 0 : own})[0]);
    return overflowed ? INFINITY : norm;
  }
};

void overflow_flag_read_before_reduce(Assembly& assembly) {
  if (assembly.spec.zero.offload) use_optimizer<FlagReadBeforeReduce>(assembly);
}

}  // namespace

std::vector<Fault> offload_faults() {
  return {{"lamb-host-norm-on-device-group", lamb_host_norm_on_device_group},
          {"cpu-norm-handed-to-nccl", cpu_norm_handed_to_nccl},
          {"offload-drops-microbatches", offload_drops_microbatches},
          {"async-weight-copy-not-awaited", use_optimizer<WeightCopyNotAwaited>},
          {"block-reads-weights-before-update", block_reads_weights_before_update},
          {"overflow-flag-read-before-reduce", overflow_flag_read_before_reduce}};
}

}  // namespace twinstep::faults
