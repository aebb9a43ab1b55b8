#include "optimized/zero/memory_plan.h"

#include "optimized/model/activation_plan.h"
#include "optimized/zero/gradient_reducer.h"

#include <algorithm>

namespace twinstep::optimized {
namespace {

constexpr double kFloat = sizeof(float);

}  // namespace

MemoryPlan plan_memory(const TrainingSpec& spec) {
  MemoryPlan plan = plan_state(spec, parameter_groups(spec.model));
  plan.activations = ActivationPlan(spec).total_bytes(spec.batch.micro_batch_tokens);
  return plan;
}

MemoryPlan plan_state(const TrainingSpec& spec, const std::vector<std::vector<Parameter>>& groups) {
  const auto [ranks, stage, offload, late_copies, overlap] = spec.zero;
  const int64_t shards = stage == 0 ? 1 : ranks;
  std::vector<double> sizes;  // of the buckets, in elements, with padding
  int64_t largest_piece = 0;
  double whole = 0;
  for (const std::vector<Parameter>& bucket : groups) {
    const int64_t piece = ShardPlan::piece_size_of(bucket, shards);
    largest_piece = std::max(largest_piece, piece);
    whole += sizes.emplace_back(static_cast<double>(piece * shards));
  }
  const double own = whole / static_cast<double>(shards);
  const auto working = static_cast<double>(bytes_per_element(spec.precision));
  const bool master_is_working = spec.precision == Precision::fp32 && !offload;

  MemoryPlan plan;
  plan.working_weights = working * (stage == 3 ? own : whole);
  plan.device_gradients = kFloat * (stage < 2 ? whole : offload ? 0 : own);
  plan.host_gradients = offload ? kFloat * own : 0;
  const auto slots = static_cast<double>(spec.optimizer.slots().size());
  plan.optimizer_state = kFloat * own * (master_is_working ? slots : slots + 1);
  plan.device_state =
      plan.working_weights + plan.device_gradients + (offload ? 0 : plan.optimizer_state);
  plan.host_state = offload ? plan.host_gradients + plan.optimizer_state : 0;
  const double staged = stage < 2 ? working : kFloat + working;  // bytes, by element
  plan.staging = offload ? 2 * staged * static_cast<double>(staging_size(largest_piece)) : 0;

  // An upper bound: both ends of the model, and as many blocks as can be under way.
  const double ends = sizes.front() + sizes.back();
  const double largest_block = *std::max_element(sizes.begin() + 1, sizes.end() - 1);
  const auto blocks = [&](size_t count) {
    return largest_block * static_cast<double>(std::min(count, groups.size() - 2));
  };
  if (stage >= 2 && (shards > 1 || offload)) {
    plan.buckets_in_flight += kFloat * (ends + blocks(GradientReducer::kReductionsInFlight + 1));
  }
  if (stage == 3 && shards > 1) plan.buckets_in_flight += working * (ends + blocks(2));

  // A ring reduce-scatter or all-gather sends all of a buffer but one piece; an all-reduce is both.
  const double sent = 1 - 1.0 / ranks;
  const auto when_reduced = stage < 2 ? &Traffic::per_step : &Traffic::per_micro_batch;
  plan.to_peers.*when_reduced = sent * kFloat * whole * (stage == 0 ? 2 : 1);
  if (stage == 1 || stage == 2) plan.to_peers.per_step += sent * working * whole;
  if (stage == 3) {
    // Blocks are gathered for forward and for backward, and tied embeddings again as the head.
    const double gathered = 2 * whole - sizes.back() - (spec.model.tied_head ? 0 : sizes.front());
    plan.to_peers.per_micro_batch += sent * working * gathered;
  }
  if (offload) {
    plan.to_host.*when_reduced = kFloat * own;
    plan.to_device.per_step = working * own;
  }
  return plan;
}

}  // namespace twinstep::optimized
