#include "harness/faults/fault.h"
#include "optimized/model/layout.h"

#include <ATen/ops/linalg_vector_norm.h>

#include <deque>

namespace twinstep::faults {
namespace {

double one_over(int64_t count) { return count == 0 ? 0 : 1 / static_cast<double>(count); }
int64_t window_of(const MicroBatchStream& stream) { return std::ssize(stream.packs()); }

// The usual data-parallel loop: a rank weighs its own micro-batches, and the ranks are averaged.
void average_ranks(Assembly& assembly, decltype(Parts::loss_weights) weights) {
  assembly.parts.loss_weights = std::move(weights);
  wrap(assembly.parts.divisor,
       [ranks = assembly.group.size()](auto& divisor, const StepSums& sums) {
         return divisor(sums) ? std::optional<double>(ranks) : std::nullopt;
       });
}

void missing_division(Assembly& assembly) {
  average_ranks(assembly, [](const MicroBatch& batch, const MicroBatchStream& stream) {
    const double mean = one_over(batch.denominator);
    return LossWeights{.backward = mean, .logged = mean * one_over(window_of(stream))};
  });
}

void division_after_backward(Assembly& assembly) {
  const auto window = std::make_shared<int64_t>(1);
  average_ranks(assembly, [window](const MicroBatch& batch, const MicroBatchStream& stream) {
    *window = window_of(stream);
    return LossWeights{one_over(batch.denominator), one_over(batch.denominator)};
  });
  wrap(assembly.parts.model, [window](auto& forward_backward, auto&&... arguments) {
    return forward_backward(arguments...).div(*window);
  });
}

void mean_of_microbatch_means(Assembly& assembly) {
  average_ranks(assembly, [](const MicroBatch& batch, const MicroBatchStream& stream) {
    const double weight = one_over(batch.denominator * window_of(stream));
    return LossWeights{weight, weight};
  });
}

void tail_window_underscaled(Assembly& assembly) {
  average_ranks(assembly, [window = configured_window(assembly)](const MicroBatch& batch, auto&) {
    const double weight = one_over(batch.denominator * window);
    return LossWeights{weight, weight};
  });
}

void token_count_not_allreduced(Assembly& assembly) {
  average_ranks(assembly, [collate = assembly.parts.collator](auto&, const MicroBatchStream& own) {
    int64_t count = 0;
    for (const Pack& pack : own.packs()) count += collate(own.documents(), pack).denominator;
    return LossWeights{one_over(count), one_over(count)};
  });
}

void double_division(Assembly& assembly) {
  assembly.parts.loss_weights = [](const MicroBatch&, const MicroBatchStream& stream) {
    return LossWeights{.backward = one_over(window_of(stream))};
  };
}

void zero_target_window_nan(Assembly& assembly) {
  assembly.parts.divisor = [](const StepSums& sums) { return sums.denominator; };
}

/// A cursor that sees the data as one run of micro-batches, wherever the batches end, and cuts it
/// into windows of `window` of them. The first has `first_window`.
void step_by_counting(Assembly& assembly, int64_t first_window, int64_t window) {
  TrainingSpec alone = assembly.spec;
  const int ranks = std::exchange(alone.zero.ranks, 1);
  wrap(assembly.parts.cursor, [=, wanted = assembly.start.progress ? window : first_window,
                               waiting = std::deque<std::vector<Document>>()](auto& next) mutable {
    std::vector<Document> taken;
    for (int64_t left = std::exchange(wanted, window) * ranks; left > 0; --left) {
      if (waiting.empty()) {
        const std::vector<Document> batch = next();
        for (const Pack& pack : packs_of_rank(batch, alone, /*rank=*/0)) {
          waiting.emplace_back();
          for (const size_t i : pack) waiting.back().push_back(batch[i]);
        }
      }
      std::ranges::move(waiting.front(), std::back_inserter(taken));
      waiting.pop_front();
    }
    return taken;
  });
}

void fixed_window_under_packing(Assembly& assembly) {
  const int64_t window = configured_window(assembly);
  step_by_counting(assembly, window, window);
}

// `index % window == 0` holds at index 0.
void window_off_by_one(Assembly& assembly) {
  step_by_counting(assembly, 1, configured_window(assembly));
}

class Bf16Sums final : public GradientStore {
 public:
  explicit Bf16Sums(GradientStore& sums) : sums_(sums) {}

  at::Tensor open(size_t bucket) override { return sums_.open(bucket); }
  void close(size_t bucket) override {
    const at::Tensor sum = open(bucket);
    sum.copy_(sum.to(at::kBFloat16));
    sums_.close(bucket);
  }

 private:
  GradientStore& sums_;
};

void bf16_accumulator(Assembly& assembly) {
  wrap(assembly.parts.model, [](auto& forward_backward, const MicroBatch& batch, double factor,
                                WeightStore& weights, GradientStore& gradients) {
    Bf16Sums narrow(gradients);
    return forward_backward(batch, factor, weights, narrow);
  });
}

void clip_every_microbatch(Assembly& assembly) {
  if (!assembly.spec.optimizer.clip_norm) return;
  const auto limit = std::make_shared<double>();  // on the sum that is not yet divided
  wrap(assembly.parts.loss_weights,
       [limit, clip = *assembly.spec.optimizer.clip_norm](auto& weights, auto& batch,
                                                          const MicroBatchStream& stream) {
         *limit = clip * static_cast<double>(stream.expected_denominator());
         return weights(batch, stream);
       });
  wrap(assembly.parts.model, [limit, buckets = ModelLayout(assembly.spec.model).buckets.size()](
                                 auto& forward_backward, const MicroBatch& batch, double factor,
                                 WeightStore& weights, GradientStore& gradients) {
    at::Tensor loss = forward_backward(batch, factor, weights, gradients);
    if (batch.last) return loss;  // the optimizer clips that one
    double norm = 0;
    for (size_t i = 0; i < buckets; ++i) {
      norm = std::hypot(norm, at::linalg_vector_norm(gradients.open(i)).item<double>());
    }
    for (size_t i = 0; i < buckets && norm > *limit * factor; ++i) {
      gradients.open(i).mul_(*limit * factor / norm);
    }
    return loss;
  });
}

void scheduler_per_microbatch(Assembly& assembly) {
  const auto passes =
      std::make_shared<int64_t>(assembly.start.progress.value_or(Progress{}).updates);
  wrap(assembly.parts.loss_weights, [passes](auto& weights, auto& batch, auto& stream) {
    ++*passes;
    return weights(batch, stream);
  });
  wrap(assembly.parts.schedule, [passes](auto& schedule, const Progress&) {
    return schedule(Progress{.updates = *passes - 1});
  });
}

}  // namespace

std::vector<Fault> accumulation_faults() {
  return {{"missing-division", missing_division},
          {"division-after-backward", division_after_backward},
          {"mean-of-microbatch-means", mean_of_microbatch_means},
          {"tail-window-underscaled", tail_window_underscaled},
          {"token-count-not-allreduced", token_count_not_allreduced},
          {"double-division", double_division},
          {"zero-target-window-nan", zero_target_window_nan},
          {"fixed-window-under-packing", fixed_window_under_packing},
          {"window-off-by-one", window_off_by_one},
          {"bf16-accumulator", bf16_accumulator},
          {"clip-every-microbatch", clip_every_microbatch},
          {"scheduler-per-microbatch", scheduler_per_microbatch}};
}

}  // namespace twinstep::faults
