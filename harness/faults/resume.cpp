#include "harness/faults/fault.h"
#include "optimized/accumulation/loss_scaler.h"
#include "optimized/model/layout.h"
#include "optimized/packing/data_cursor.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

namespace twinstep::faults {
namespace {

void resume_data_at(Assembly& assembly, int64_t taken) {
  if (!assembly.start.progress) return;
  assembly.parts.cursor = [at = DataCursor(assembly.corpus, assembly.spec, taken)]() mutable {
    return at.next();
  };
}

// The resumed loader skips the right number of batches, but in the order of epoch 0.
void resume_resets_shuffle_epoch(Assembly& assembly) {
  const int64_t within_epoch = assembly.start.documents_taken() % assembly.corpus.size();
  if (within_epoch > 0) resume_data_at(assembly, within_epoch);
}

// One micro-batch is skipped for each step.
void resume_skip_ignores_accumulation(Assembly& assembly) {
  resume_data_at(assembly, assembly.start.documents_taken() / configured_window(assembly));
}

// A packer that fills rows as it reads is one document ahead. Only the reader's place is saved.
void packer_pending_sample_lost(Assembly& assembly) {
  const int64_t taken = assembly.start.documents_taken();
  const bool held_over = assembly.spec.batch.packing && taken % assembly.corpus.size() > 0;
  if (held_over) resume_data_at(assembly, taken + 1);
}

void loss_scale_not_saved(Assembly& assembly) {
  if (!assembly.start.progress) return;
  assembly.start.progress->loss_scale = LossScaler(assembly.spec).first_scale();
  assembly.start.progress->steps_at_scale = 0;
}

at::Tensor flat_bucket(const std::vector<Parameter>& bucket, const WeightSource& source) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(bucket.size());
  for (const Parameter& parameter : bucket) tensors.push_back(source(parameter).flatten());
  return at::cat(tensors);
}

// The optimizer is built on the first weights, and loading then reaches the model's copy alone.
void offloaded_master_stale_after_load(Assembly& assembly) {
  if (!assembly.start.progress || !assembly.spec.zero.offload) return;
  wrap(assembly.parts.optimizer, [first = assembly.first_weights](auto& make,
                                                                  const Partition& partition,
                                                                  const StateSource& saved) {
    std::unique_ptr<ZeroOptimizer> optimizer = make(partition, StateSource{first, saved.slots});
    for (size_t bucket = 0; bucket < partition.plan.buckets(); ++bucket) {
      const at::Tensor loaded = flat_bucket(partition.plan.parameters(bucket), saved.weights);
      optimizer->weights().acquire(bucket).narrow(0, 0, loaded.numel()).copy_(loaded);
    }
    return optimizer;
  });
}

// The moments are cut into pieces of another alignment than the weights: a multiple of 2, not 1.
WeightSource cut_with_other_alignment(const Partition& partition, const WeightSource& saved) {
  TensorMap moments;
  const ShardPlan& plan = partition.plan;
  for (size_t bucket = 0; bucket < plan.buckets(); ++bucket) {
    const int64_t piece = plan.piece_size(bucket);
    const at::Tensor flat = flat_bucket(plan.parameters(bucket), saved);
    const at::Tensor pieces = at::zeros({plan.shards(), piece + piece % 2});
    pieces.flatten().narrow(0, 0, flat.numel()).copy_(flat);
    moments.merge(partition.by_name(bucket, pieces.narrow(1, 0, piece).flatten()));
  }
  return [moments](const Parameter& parameter) { return moments.at(parameter.name); };
}

void reshard_ignores_alignment_padding(Assembly& assembly) {
  if (!assembly.start.progress) return;
  wrap(assembly.parts.optimizer, [slots = assembly.spec.optimizer.slots()](
                                     auto& make, const Partition& partition, StateSource saved) {
    std::map<std::string, WeightSource> cut;
    for (const std::string& slot : slots)
      cut[slot] = cut_with_other_alignment(partition, std::bind_front(saved.slots, slot));
    saved.slots = [cut](const std::string& slot, const Parameter& each) {
      return cut.at(slot)(each);
    };
    return make(partition, saved);
  });
}

/// Writes a checkpoint under its final name, and trusts the highest number.
class TrustingStore final : public CheckpointStore {
 public:
  using CheckpointStore::CheckpointStore;

  void save(RankTrainer& trainer, bool writer, int64_t, const OnFile& on_file) const override {
    const Path path = path_of(trainer.progress().steps);
    if (writer) std::filesystem::create_directory(path);
    write_checkpoint(path, trainer, identity(), writer, on_file);
  }

  std::optional<Checkpoint> recover(std::vector<std::string>&) const override {
    if (!holds_checkpoints()) return std::nullopt;
    return Checkpoint(newest_first().front());
  }
};

StorePtr torn_checkpoint_chosen(Path folder, Json identity) {
  return std::make_unique<TrustingStore>(std::move(folder), std::move(identity));
}

}  // namespace

std::vector<Fault> resume_faults() {
  return {{"resume-resets-shuffle-epoch", resume_resets_shuffle_epoch},
          {"resume-skip-ignores-accumulation", resume_skip_ignores_accumulation},
          {"packer-pending-sample-lost", packer_pending_sample_lost},
          {"loss-scale-not-saved", loss_scale_not_saved},
          {"offloaded-master-stale-after-load", offloaded_master_stale_after_load},
          {"reshard-ignores-alignment-padding", reshard_ignores_alignment_padding},
          {.name = "torn-checkpoint-chosen", .store = torn_checkpoint_chosen}};
}

}  // namespace twinstep::faults
