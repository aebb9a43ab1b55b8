#pragma once

#include "harness/io/tensor_map.h"
#include "harness/spec/optimizer_spec.h"

namespace twinstep::reference {

/// The Euclidean norm, summed in fp64: LibTorch's fp32 norm is 0.35% off at 39M elements.
double l2_norm(const at::Tensor& tensor);
double global_norm(const TensorMap& tensors);

/// What clipping multiplies a gradient of this norm by.
double clip_factor(const OptimizerSpec& spec, double gradient_norm);

/// The rate of the update that follows `updates` earlier ones, as transformers' schedules give it.
double learning_rate(const OptimizerSpec& spec, int64_t updates, int64_t total_steps);

struct TensorStep {
  TensorMap slots;
  at::Tensor direction;  // LAMB's u: Adam's step plus the decay
  at::Tensor change;     // to add to the weights
  double trust = 1;
};

/// The slots of a tensor like `w` before its first update.
TensorMap first_slots(const OptimizerSpec& spec, const at::Tensor& w);

/// Update number `t` (from 1) of one tensor, in the dtype of its arguments.
TensorStep step_tensor(const OptimizerSpec& spec, const std::string& name, int64_t t, double lr,
                       const at::Tensor& w, const at::Tensor& clipped_gradient,
                       const TensorMap& slots);

}  // namespace twinstep::reference
