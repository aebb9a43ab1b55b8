#pragma once

#include "harness/spec/layer_spec.h"

#include <ATen/core/Tensor.h>

namespace twinstep::reference {

/// Turns x [heads, n, d] by its positions. The angles are computed in `wide`.
at::Tensor rotate(const RopeSpec& rope, const at::Tensor& x, at::ScalarType wide);

}  // namespace twinstep::reference
