#pragma once

// The tables that scenarios and traces share.

#include "harness/spec/training_spec.h"
#include "harness/io/settings.h"

namespace twinstep {

/// Counts of steps, documents and tokens go up to this, so that their products fit 64 bits.
inline constexpr int64_t kMaxCount = INT32_MAX;

LossSpec read_loss(Settings& table);
OptimizerSpec read_optimizer(Settings& table);

Json loss_json(const LossSpec& loss);
Json optimizer_json(const OptimizerSpec& optimizer);

}  // namespace twinstep
