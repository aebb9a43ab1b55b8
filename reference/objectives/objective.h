#pragma once

#include "harness/spec/document.h"
#include "harness/spec/objective_spec.h"

#include <ATen/core/Tensor.h>

namespace twinstep::reference {

/// What some rows of logits are to predict.
struct Targets {
  at::Tensor ids;  // [n], or kIgnoredLabel
  /// [n, 3] in fp64, for `policy_gradient`: the advantage, the old log-probability, and whether the
  /// ratio counts as clipped. The last two are NaN where they are not given.
  at::Tensor rollouts;

  Targets of_rows(const at::Tensor& rows) const {
    return {ids.index_select(0, rows), rollouts.index_select(0, rows)};
  }
  /// Those that have a target.
  at::Tensor rows() const;
};

/// One for each position, on the host.
Targets targets_of(const Document& document);

/// logits [n, vocab] -> the loss of each row, which is 0 where its label is ignored.
at::Tensor target_losses(const ObjectiveSpec& objective, const at::Tensor& logits,
                         const Targets& targets, double softmax_sum_error = 0);

}  // namespace twinstep::reference
