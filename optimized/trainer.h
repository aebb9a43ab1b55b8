#pragma once

#include "harness/spec/trainer.h"
#include "optimized/accumulation/loss_scaler.h"
#include "optimized/parts.h"

namespace twinstep::optimized {

/// Where a run starts: from its first weights, or from a checkpoint.
struct Start {
  StateSource state;
  std::optional<Progress> progress;

  int64_t documents_taken() const { return progress ? progress->documents : 0; }
};

/// One rank of the optimized trainer. Every call that is not const is collective.
class RankTrainer final : public Trainer {
 public:
  RankTrainer(const TrainingSpec& spec, const Corpus& corpus, const Start& start, Backend& backend,
              Group& group);
  RankTrainer(const TrainingSpec& spec, Parts parts, const Start& start, Backend& backend,
              Group& group);

  StepSummary step() override { return take_step(nullptr); }
  /// Holds this rank's documents and working weights; rank 0's also has all the other tensors.
  StepRecord recorded_step() override;
  /// On rank 0; empty on the others.
  TensorMap weights() override { return gather(ZeroOptimizer::Part::weights); }

  /// With `zero.overlap`, a step leaves its update to the next one. This makes it now, as any call
  /// that reads the state does.
  void finish_update() { optimizer_->finish_update(); }

  /// Runs the next micro-batch and drops its result, so that a timed first step is like any other.
  void warm_up();

  /// The state of one bucket after another, so that a checkpoint never needs all of it at once.
  void for_each_bucket(const std::function<void(const OptimizerState&)>& visit);

  /// Makes this rank's gradient overflow in the next step.
  void overflow_next_step() { optimizer_->gradients().overflow_once(); }

  const Progress& progress() const { return progress_; }
  /// The most that was held between two micro-batches.
  StateBytes state_bytes() const { return state_bytes_; }

 private:
  StepSummary take_step(StepRecord* record);
  MicroBatchStream stream_of(std::vector<Document> documents) const;
  StepSums run_micro_batches(MicroBatchStream& stream, double loss_factor, StepRecord* record);
  void note_held_bytes();
  TensorMap gather(ZeroOptimizer::Part part);
  OptimizerState gather_state();

  TrainingSpec spec_;
  LossScaler scaler_;
  Progress progress_;
  Parts parts_;
  Partition partition_;
  std::unique_ptr<ZeroOptimizer> optimizer_;
  StateBytes state_bytes_;
};

}  // namespace twinstep::optimized
