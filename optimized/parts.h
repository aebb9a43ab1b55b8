#pragma once

#include "optimized/accumulation/micro_batch_stream.h"
#include "optimized/accumulation/step_sums.h"
#include "optimized/zero/zero_optimizer.h"

namespace twinstep::optimized {

/// What a micro-batch's summed loss is multiplied by.
struct LossWeights {
  double backward = 1;
  double logged = 1;
};

/// What one rank of the trainer is assembled from, in the order in which a step uses them.
/// Any of them may be wrapped or replaced.
struct Parts {
  /// The documents of the next step, of all ranks. A copy goes on from the same place.
  std::function<std::vector<Document>()> cursor;
  /// This rank's micro-batches of those documents: at least one, which may be empty.
  std::function<std::vector<Pack>(std::span<const Document>)> packer;
  Collator collator;

  std::function<LossWeights(const MicroBatch&, const MicroBatchStream&)> loss_weights;
  /// As Transformer::forward_backward.
  std::function<at::Tensor(const MicroBatch&, double loss_factor, WeightStore&, GradientStore&)>
      model;
  std::function<Flops(const MicroBatch&)> flop_counter;
  /// What the loss and the gradient, summed over micro-batches and ranks, are divided by. Nothing:
  /// the step is skipped.
  std::function<std::optional<double>(const StepSums&)> divisor;

  /// The learning rate of the next step.
  std::function<double(const Progress&)> schedule;
  std::function<UpdateRule(int64_t update, double rate, double gradient_scale, double norm)>
      update_rule;
  /// Called once.
  std::function<std::unique_ptr<ZeroOptimizer>(const Partition&, const StateSource&)> optimizer;
};

/// The trainer's own parts, for a run that has taken `documents_taken` so far. They refer to
/// `corpus` and `backend`.
Parts standard_parts(const TrainingSpec& spec, const Corpus& corpus, int64_t documents_taken,
                     Backend& backend, int rank);

}  // namespace twinstep::optimized
