#pragma once

#include "harness/spec/model_spec.h"
#include "optimized/backend/backend.h"

#include <bit>

namespace twinstep::optimized {

/// The rotary positions that a model's layers use, each kind once.
std::vector<RopeSpec> distinct_ropes(const ModelSpec& model);

/// The cosines and sines of every position so far, computed in fp64.
class RotaryTable {
 public:
  RotaryTable(RopeSpec spec, Backend& backend) : spec_(std::move(spec)), backend_(backend) {}

  /// It grows by powers of two.
  static int64_t positions_for(int64_t limit) {
    return static_cast<int64_t>(std::bit_ceil<uint64_t>(limit));
  }

  const RopeSpec& spec() const { return spec_; }

  /// Fills out [rows, width] for `positions` [rows], which are all below `limit`.
  void look_up(const at::Tensor& positions, int64_t limit, at::Tensor out);

 private:
  RopeSpec spec_;
  Backend& backend_;
  at::Tensor table_;  // [positions, width]
};

}  // namespace twinstep::optimized
