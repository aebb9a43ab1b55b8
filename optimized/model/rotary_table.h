#pragma once

#include "harness/spec/model_spec.h"

#include <ATen/core/Tensor.h>

namespace twinstep::optimized {

/// The rotary positions that a model's layers use, each kind once.
std::vector<RopeSpec> distinct_ropes(const ModelSpec& model);

/// The cosines and sines of every position so far, computed in fp64.
class RotaryTable {
 public:
  explicit RotaryTable(RopeSpec spec) : spec_(std::move(spec)) {}

  const RopeSpec& spec() const { return spec_; }

  /// Fills out [rows, width] for `positions` [rows], which are all below `limit`.
  void look_up(const at::Tensor& positions, int64_t limit, at::Tensor out);

 private:
  RopeSpec spec_;
  at::Tensor table_;  // [positions, width]
};

}  // namespace twinstep::optimized
