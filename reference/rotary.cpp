#include "reference/rotary.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/tensor.h>

#include <numbers>

namespace twinstep::reference {
namespace {

// For each pair, 1 where YaRN keeps its frequency and 0 where it divides it by the factor.
at::Tensor yarn_share_kept(const RopeSpec& rope, const at::TensorOptions& options) {
  const auto width = static_cast<double>(rope.width);
  const auto pair_that_makes = [&](double turns) {
    const double wavelength = static_cast<double>(rope.original_positions) / turns;
    return width / 2 * std::log(wavelength / (2 * std::numbers::pi)) / std::log(rope.theta);
  };
  const double fast = pair_that_makes(rope.fast_turns);
  const double slow = pair_that_makes(rope.slow_turns);
  const double first = std::max(rope.whole_pairs ? std::floor(fast) : fast, 0.0);
  const double last = std::min(rope.whole_pairs ? std::ceil(slow) : slow, width - 1);
  const double span = last == first ? 0.001 : last - first;
  return 1 - ((at::arange(rope.width / 2, options) - first) / span).clamp(0, 1);
}

// [width / 2], in radians a position.
at::Tensor frequencies_of(const RopeSpec& rope, const at::TensorOptions& options) {
  const at::Tensor exponents = at::arange(0, rope.width, 2, options) / rope.width;
  at::Tensor plain = at::pow(rope.theta, exponents).reciprocal();
  const auto blend = [&](const at::Tensor& kept) {
    return plain * (kept + (1 - kept) / rope.factor);
  };
  switch (rope.scaling) {
    case RopeScaling::none:
      break;
    case RopeScaling::linear:
      return plain / rope.factor;
    case RopeScaling::llama3: {
      const at::Tensor turns = plain * rope.original_positions / (2 * std::numbers::pi);
      return blend(((turns - rope.slow_turns) / (rope.fast_turns - rope.slow_turns)).clamp(0, 1));
    }
    case RopeScaling::yarn:
      return blend(yarn_share_kept(rope, options));
    case RopeScaling::longrope:
      return plain / at::tensor(rope.pair_factors).to(options);
  }
  return plain;
}

}  // namespace

at::Tensor rotate(const RopeSpec& rope, const at::Tensor& x, at::ScalarType wide) {
  const auto options = x.options().dtype(wide);
  const at::Tensor angles =
      at::arange(x.size(1), options).outer(frequencies_of(rope, options));  // [n, width / 2]
  const auto table = [&](const at::Tensor& values) {
    return (rope.amplitude == 1 ? values : values * rope.amplitude).to(x.dtype());
  };
  const at::Tensor cos = table(angles.cos());
  const at::Tensor sin = table(angles.sin());
  std::vector<at::Tensor> parts = x.split(rope.width / 2, -1);  // any after the second stay
  const at::Tensor first = parts[0];
  const at::Tensor second = parts[1];
  parts[0] = first * cos - second * sin;
  parts[1] = second * cos + first * sin;
  return at::cat(parts, -1);
}

}  // namespace twinstep::reference
