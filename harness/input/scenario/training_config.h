#pragma once

// The tables that scenarios and traces share.

#include "harness/io/settings.h"
#include "harness/spec/training_spec.h"

namespace twinstep {

/// Counts of steps, documents and tokens go up to this, so that their products fit 64 bits.
inline constexpr int64_t kMaxCount = INT32_MAX;

/// Both read the table `loss`.
ObjectiveSpec read_objective(Settings& table);
/// With the keys of `policy_gradient`, which a trace cannot declare.
ObjectiveSpec read_trained_objective(Settings& table);
LossScaleSpec read_loss_scale(Settings& table);
/// One that the optimized trainer has.
OptimizerSpec read_optimizer(Settings& table);
/// Any that the reference has.
OptimizerSpec read_recorded_optimizer(Settings& table);

/// Options that are off are left out, so that earlier releases can read it.
Json objective_json(const ObjectiveSpec& objective);
Json loss_json(const TrainingSpec& training);
Json optimizer_json(const OptimizerSpec& optimizer);

}  // namespace twinstep
