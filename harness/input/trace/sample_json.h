#pragma once

#include "harness/io/settings.h"
#include "harness/spec/sample.h"
#include "harness/spec/step_record.h"

namespace twinstep {

/// From a step's `observed`. Takes the sketches out of `tensors`. Unset if the step is whole.
std::optional<Sample> read_sample(Settings& observed, const std::vector<Parameter>& trained,
                                  TensorMap& tensors);

}  // namespace twinstep
