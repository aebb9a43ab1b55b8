#pragma once

#include "harness/spec/comparison.h"

#include <ATen/core/Tensor.h>

namespace twinstep {

/// If it fails, gives it the elements in which `found` is furthest from `truth`.
void add_excerpt(Comparison& comparison, const at::Tensor& found, const at::Tensor& truth);

}  // namespace twinstep
