#include "optimized/model/rotary_table.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <numbers>

namespace twinstep::optimized {
namespace {

// 0 at `from`, 1 at `to`, linear between them and constant outside.
double ramp(double x, double from, double to) {
  return std::clamp((x - from) / (to - from), 0.0, 1.0);
}

// In radians a position.
double angular_speed(const RopeSpec& rope, int64_t pair) {
  const auto index = static_cast<double>(pair);
  const double pairs = static_cast<double>(rope.width) / 2;
  const double speed = std::pow(rope.theta, -index / pairs);
  const double slowed = speed / rope.factor;
  // The turns of pair 0 in the original positions. Pair i makes theta^(i / pairs) times fewer.
  const double most_turns = static_cast<double>(rope.original_positions) / (2 * std::numbers::pi);

  if (rope.scaling == RopeScaling::longrope) return speed / rope.pair_factors[pair];
  if (rope.scaling == RopeScaling::llama3) {
    return std::lerp(slowed, speed, ramp(speed * most_turns, rope.slow_turns, rope.fast_turns));
  }
  if (rope.scaling == RopeScaling::yarn) {
    double from = pairs * std::log2(most_turns / rope.fast_turns) / std::log2(rope.theta);
    double to = pairs * std::log2(most_turns / rope.slow_turns) / std::log2(rope.theta);
    if (rope.whole_pairs) {
      from = std::floor(from);
      to = std::ceil(to);
    }
    from = std::max(from, 0.0);
    to = std::min(to, 2 * pairs - 1);
    return std::lerp(speed, slowed, ramp(index, from, to == from ? to + 0.001 : to));
  }
  return slowed;  // without scaling, the factor is 1
}

}  // namespace

std::vector<RopeSpec> distinct_ropes(const ModelSpec& model) {
  std::vector<RopeSpec> ropes;
  for (const LayerSpec& layer : model.layers) {
    const std::optional<RopeSpec>& rope = layer.attention.rope;
    if (rope && std::ranges::count(ropes, *rope) == 0) ropes.push_back(*rope);
  }
  return ropes;
}

void RotaryTable::look_up(const at::Tensor& positions, int64_t limit, at::Tensor out) {
  if (!table_.defined() || table_.size(0) < limit) {
    std::vector<double> speeds(spec_.width / 2);
    for (int64_t pair = 0; pair < spec_.width / 2; ++pair)
      speeds[pair] = angular_speed(spec_, pair);
    const at::Tensor angles =
        at::arange(positions_for(limit), at::kDouble).outer(at::tensor(speeds));
    const at::Tensor values = at::cat({angles.cos(), angles.sin()}, 1).mul_(spec_.amplitude);
    table_.reset();
    table_ = backend_.allocate(values.numel(), at::kFloat, Place::device).view(values.sizes());
    backend_.upload(table_, values.to(at::kFloat));
  }
  at::index_select_out(out, table_, 0, positions);
}

}  // namespace twinstep::optimized
