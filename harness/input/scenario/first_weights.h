#pragma once

#include "harness/input/scenario/scenario.h"
#include "harness/spec/trainer.h"

namespace twinstep {

/// The weights in the scenario's model folder, or else seeded ones, drawn as transformers draws
/// them. Seeded weights depend on the seed and the model alone. Throws InputError.
WeightSource first_weights(const Scenario& scenario);

}  // namespace twinstep
