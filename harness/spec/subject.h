#pragma once

#include "harness/spec/training_spec.h"

#include <c10/core/Device.h>

namespace twinstep {

/// What the judge is told of the trainer that it judges.
struct Subject {
  ModelSpec model;
  Precision precision = Precision::fp32;
  ObjectiveSpec objective;
  OptimizerSpec optimizer;
  /// It promises to take its long sums (norms, the loss, gradients of embeddings and of norms'
  /// parameters) in fp32 or wider. Otherwise it is allowed the error of PyTorch's narrower ones.
  bool sums_widely = false;
  /// It may compute a token once for all the documents that begin with it.
  bool shares_prefixes = true;
  /// Where the reference runs to sample the noise.
  c10::Device device = c10::kCPU;

  bool tf32 = false;            // in fp32: its products read 11 significant bits
  bool knows_model = true;      // else a gradient is judged only where a record has plain runs
  bool knows_optimizer = true;  // else no update is
  /// Nobody declared what it should do. So what it does to gradients and weights outside backward
  /// and the optimizer may be meant, and leaves a stage undecided where it would otherwise fail.
  bool inferred = false;
  std::vector<Parameter> trained;  // empty: all of the model's

  /// Its products read fewer bits than fp32 has.
  bool is_narrow() const { return precision != Precision::fp32 || tf32; }
};

}  // namespace twinstep
