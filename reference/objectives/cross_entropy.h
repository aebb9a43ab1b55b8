#pragma once

#include "harness/spec/objective_spec.h"

#include <ATen/core/Tensor.h>

namespace twinstep::reference {

/// logits [n, vocab] and labels [n] -> the loss of each row, which is 0 where its label is ignored.
at::Tensor cross_entropy(const ObjectiveSpec& objective, const at::Tensor& logits,
                         const at::Tensor& labels);

}  // namespace twinstep::reference
