#pragma once

// One step of another run of the same training, which a subject is compared with.

#include "harness/io/json.h"
#include "harness/io/tensor_map.h"
#include "harness/spec/loop_evidence.h"

#include <optional>
#include <vector>

namespace twinstep {

/// A document that a model was given, or else a row of numbers.
struct Example {
  std::vector<int64_t> tokens;
  std::optional<int64_t> targets;  // if the call had labels
  int64_t size = 0;                // of the row
  std::vector<double> sketch;      // its norm, then its projections on fixed short vectors
  int64_t rank = 0;
};

/// A tensor or a generator that a script keeps beside its trained weights and its optimizers.
struct KeptState {
  std::vector<double> sketch;
  double size = 0;     // of the sketch
  bool moves = false;  // it has changed from one step to the next
};

/// What a script says of its step in the same way, whether it is head or base.
struct ScriptAccount {
  std::vector<Example> examples;
  std::optional<double> backward_loss;   // what backward started from, as a mean over the ranks
  std::map<std::string, Json> settings;  // the optimizer's, by tensor
  std::string draws;                     // a digest of the random numbers that its passes drew
  bool sampled = false;                  // it ran without gradients too, as for sampling
  bool on_gpu = false;
  std::map<std::string, KeptState> state;  // after the step, by the script's name for it
};

/// Base computes its gradient from head's weights, and its change from head's gradient.
struct BaseRun {
  TensorMap weights;       // at the update; empty if base left those that it was given as they were
  TensorMap raw_gradient;  // the three are as in a StepRecord, and none is empty
  TensorMap gradient;
  TensorMap applied_gradient;
  TensorMap change;
  std::optional<double> backward_loss;
  std::optional<double> logged_loss;
  std::vector<Example> examples;
};

struct BaseStep {
  std::vector<BaseRun> runs;  // in fp64, then at head's precision; or none, for `failure`
  std::string failure;
  ScriptAccount account;
  int64_t micro_batches = 1;
  std::vector<GradientChange> changes;
  std::vector<double> clip_thresholds;
  std::vector<std::string> frozen_in_head;  // and trained by base
  // Why a disagreement would prove nothing.
  std::string gradient_excuse;
  std::string update_excuse;
};

}  // namespace twinstep
