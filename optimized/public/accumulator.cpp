#include <twinstep/accumulator.h>

#include "optimized/accumulation/accumulate.h"
#include "optimized/public/require.h"
#include "optimized/public/shards.h"

#include <torch/csrc/autograd/autograd.h>

namespace twinstep {
namespace {

// `gradients` has one for each parameter in the plan's order, undefined where there is none.
void add_gradients(const std::vector<at::Tensor>& gradients, const optimized::ShardPlan& plan,
                   optimized::GradientReducer& sums) {
  auto gradient = gradients.begin();
  for (size_t bucket = 0; bucket < plan.buckets(); ++bucket) {
    const at::Tensor sum = sums.open(bucket);
    int64_t offset = 0;
    for (const Parameter& parameter : plan.parameters(bucket)) {
      if (gradient->defined())
        sum.narrow(0, offset, parameter.size()).view(parameter.shape).add_(*gradient);
      offset += parameter.size();
      ++gradient;
    }
    sums.close(bucket);
  }
}

// From stage 2 every micro-batch has collectives, so a rank that runs out joins with empty ones.
size_t most_of_any_rank(size_t own, optimized::Group& group) {
  std::vector<double> counts(group.size());
  counts[group.rank()] = static_cast<double>(own);
  return static_cast<size_t>(std::ranges::max(group.sum(std::move(counts))));
}

}  // namespace

std::optional<double> Accumulator::run(std::span<const PackedBatch> batches,
                                       const SummedLoss& summed_loss) {
  ZeroLamb::Shards& shards = *optimizer_.shards_;
  shards.summed_targets.reset();
  size_t rounds = std::max<size_t>(batches.size(), 1);
  if (shards.partition->stage >= 2) rounds = most_of_any_rank(rounds, *shards.group);

  optimized::GradientReducer& reducer = shards.optimizer->gradients();
  double targets = 0;
  const double loss = optimized::accumulate(reducer, rounds, [&](size_t i) {
    std::vector<at::Tensor> gradients(shards.parameters.size());
    at::Tensor term;
    if (i < batches.size() && batches[i].target_ids.numel() > 0) {
      term = summed_loss(batches[i]);
      require(term.defined() && term.dim() == 0 && term.requires_grad(),
              "Accumulator: the loss must be a scalar that depends on the parameters");
      gradients = torch::autograd::grad({term}, shards.parameters, {}, /*retain_graph=*/false,
                                        /*create_graph=*/false, /*allow_unused=*/true);
      term = term.detach().to(at::kDouble);
      targets += static_cast<double>(batches[i].target_ids.numel());
    }
    add_gradients(gradients, shards.partition->plan, reducer);
    return term;
  });

  const std::vector<double> sums = shards.group->sum({loss, targets});
  shards.summed_targets = sums[1];
  if (sums[1] == 0) return std::nullopt;
  return sums[0] / sums[1];
}

}  // namespace twinstep
