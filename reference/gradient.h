#pragma once

#include "harness/spec/document.h"
#include "harness/spec/training_spec.h"
#include "reference/model.h"

namespace twinstep::reference {

struct LossAndGradient {
  double loss = 0;         // zero, like the gradient, where there is no target
  at::Tensor loss_terms;   // [targets] in fp64: each target's share of the loss
  TensorMap gradient;      // in fp32 or wider
  FlopCount needed_flops;  // forward and backward
};

/// For each document, the weight of one of its targets in the step's loss.
std::vector<double> target_weights(const std::vector<Document>& documents, Weighting weighting);

/// The loss of a step's documents and its gradient, one document at a time. The loss is multiplied
/// by `loss_scale` for the backward pass, and the gradient divided by it.
LossAndGradient loss_and_gradient(const ModelSpec& spec, const TensorMap& weights,
                                  const std::vector<Document>& documents,
                                  const ObjectiveSpec& objective, const Arithmetic& arithmetic,
                                  double loss_scale = 1);

}  // namespace twinstep::reference
