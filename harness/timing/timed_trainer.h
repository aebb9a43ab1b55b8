#pragma once

// The trainers that `bench` times against each other.

#include "harness/input/data/dataset.h"
#include "harness/spec/trainer.h"
#include "harness/spec/training_spec.h"

namespace twinstep {

/// What a trainer says of a step that it took.
struct StepReport {
  std::optional<double> loss;
  std::optional<Progress> totals;  // a peer reports none
};

class TimedTrainer {
 public:
  virtual ~TimedTrainer() = default;

  /// Does what only a first step would: touches memory, generates kernels. Changes no weight.
  virtual void warm_up() = 0;
  /// This is what is timed.
  virtual StepReport step() = 0;
  /// Returns once its threads have stopped spinning, and the cores are free for the next.
  virtual void rest() = 0;

  /// Summed over its processes. Unknown for one that runs in this process.
  virtual std::optional<int64_t> peak_resident_bytes() = 0;
};

/// The reference, in this process.
std::unique_ptr<TimedTrainer> make_timed_reference(const TrainingSpec& training,
                                                   const Corpus& corpus,
                                                   const TensorMap& first_weights, int threads);

}  // namespace twinstep
