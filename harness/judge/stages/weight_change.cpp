#include "harness/judge/stages/weight_change.h"

#include "harness/judge/noise/allowance.h"
#include "harness/judge/stages/excerpt.h"
#include "reference/optimizers/optimizer.h"

#include <ATen/TensorOperators.h>

#include <algorithm>
#include <cmath>

namespace twinstep {
namespace {

// Random rounding strays further than this many standard deviations once in 10^9 sums.
constexpr double kDeviations = 6.5;
// A few weights give only a few samples of the noise, so each may be off by this much of its step.
constexpr double kFinestAtOneWeight = 1.0 / 16;

/// An error, split along the true change and across it.
struct ChangeError {
  ChangeError(const at::Tensor& change, const at::Tensor& truth) {
    const at::Tensor error = change.to(at::kDouble) - truth;
    const double size = reference::l2_norm(truth);
    const double signed_along = size == 0 ? 0 : inner_product(error, truth) / size;
    along = std::abs(signed_along);
    across = reference::l2_norm(size == 0 ? error : error.sub(truth, signed_along / size));
  }

  double along;
  double across;
};

ChangeError noise_of(const WeightChange& change) {
  ChangeError noise(change.noisy, change.truth);
  if (change.iterated) {  // one error for each singular value
    const auto values = static_cast<double>(std::ranges::min(change.truth.sizes()));
    noise.along = std::max(noise.along, noise.across / std::sqrt(values));
  }
  return noise;
}

// The gap between the numbers of a 16-bit format around each x.
at::Tensor spacing_at(const at::Tensor& x, at::ScalarType dtype) {
  const double least_normal = dtype == at::kHalf ? 0x1p-14 : 0x1p-126;
  return x.abs().clamp_min(least_normal).log2().floor().exp2() * (2 * unit_roundoff(dtype));
}

// Where most weights are too coarse to take their step, those near zero still show it, since their
// gaps are small. Weight i gives the step's factor to within play_i / step_i, however it is
// rounded. This is the mean of those factors, weighted by (step_i / play_i)^4 so that the sharpest
// decide.
Comparison length_at_small_weights(const WeightChange& change, const at::Tensor& decay_rounding) {
  const at::Tensor before = change.before.to(at::kDouble);
  const at::Tensor step = change.truth.abs();
  const at::Tensor rounding =
      decay_rounding + spacing_at(before.abs() + step, change.after.scalar_type());
  // The noise of the weights that can move. That of the others is their rounding.
  const at::Tensor movable = (step / rounding).clamp_max(1);
  const at::Tensor errors = (change.noisy.to(at::kDouble) - change.truth).abs();
  const double noise = reference::l2_norm(movable * errors);
  const at::Tensor noises = errors.maximum(step * noise / reference::l2_norm(movable * step))
                                .clamp_min(noise / reference::l2_norm(movable));
  const at::Tensor play = rounding + kNoiseMultiple * noises +
                          (change.element_error + change.scalar_error + kFinestAtOneWeight) * step;

  const at::Tensor cubes = (step / play).pow(3);
  const at::Tensor misses = (change.after.to(at::kDouble) - before - change.truth) / play;
  const double size = reference::l2_norm(change.truth);
  const double scale = size / inner_product(cubes, step / play);
  return {Stage::update,
          change.name,
          "length",
          scale * std::abs(inner_product(cubes * change.truth.sign(), misses)),
          scale * cubes.sum().item<double>(),
          size};
}

// In 16 bits a step is often smaller than the gap between two weights, so no allowance on the
// distance can tell it from no step. But each new weight must be a neighbour of the exact one, and
// together they must have gone as far as rounding lets them: to the nearest, at random, or between
// the two as with a compensated sum.
Comparisons compare_rounded(const WeightChange& change) {
  const at::ScalarType dtype = change.after.scalar_type();
  const at::Tensor before = change.before.to(at::kDouble);
  const at::Tensor after = change.after.to(at::kDouble);
  const at::Tensor exact = before + change.truth;
  const double size = reference::l2_norm(change.truth);
  const ChangeError noise = noise_of(change);
  const double floor = (change.element_error + change.scalar_error) * size;

  const at::Tensor gap = spacing_at(exact.abs().maximum(after.abs()), dtype);
  const at::Tensor decay = change.separate_decay * before;
  const at::Tensor decay_rounding = decay.abs().minimum(spacing_at(before, dtype));
  const at::Tensor excess = ((after - exact).abs() - gap - decay_rounding).clamp_min(0);
  Comparisons comparisons{{Stage::update, change.name, "direction", reference::l2_norm(excess),
                           kNoiseMultiple * std::hypot(noise.along, noise.across) + floor, size}};
  if (size == 0) return comparisons;

  const at::Tensor unit = change.truth / size;
  const auto rounded = [&](const at::Tensor& x) { return x.to(dtype).to(at::kDouble); };
  const auto gone = [&](const at::Tensor& weights) {
    return inner_product(weights - before, unit);
  };
  // The doubt of the step's length comes before the rounding. Equal steps near a tie, as clipping
  // by value makes them, all go the other way together.
  const double doubt = (kNoiseMultiple * noise.along + floor) / size;
  std::vector<double> distances;
  for (const double factor : {1 - doubt, 1 + doubt}) {
    const at::Tensor step = change.truth * factor;
    distances.insert(distances.end(), {size * factor, gone(rounded(before + step)),
                                       gone(rounded(rounded(before - decay) + step + decay))});
  }
  const auto [least, most] = std::ranges::minmax(distances);
  // Bernstein's bound on random rounding. A share f of a gap is rounded with variance f (1 - f).
  const at::Tensor share = (exact - rounded(exact)).abs() / gap;
  const at::Tensor jump = (gap * unit).abs();
  const double chance = kDeviations * reference::l2_norm(jump * (share * (1 - share)).sqrt()) +
                        kDeviations * kDeviations / 6 * jump.max().item<double>();
  const double moved = std::max(distance(after, before), distance(rounded(exact), before));
  Comparison length{.stage = Stage::update,
                    .tensor = change.name,
                    .quantity = "length",
                    .error = std::abs(gone(after) - (least + most) / 2),
                    .allowed = (most - least) / 2 + chance,
                    .size = size,
                    .storable = std::min(moved, size)};
  // Weights that are seen to be rounded to the nearest need no room for chance, which in a small
  // tensor is most of the allowance. Their errors are added without signs, so none can cancel.
  const at::Tensor decayed_first = rounded(before - decay) + change.truth + decay;
  for (const at::Tensor& nearest : {rounded(exact), rounded(decayed_first)}) {
    const double error = inner_product((after - nearest).abs(), unit.abs());
    const double allowed = comparisons[0].allowed + std::abs(size - gone(nearest));
    if (!length.passes() || error > allowed || !(allowed < length.allowed)) continue;
    std::tie(length.error, length.allowed) = std::pair{error, allowed};
  }
  if (length.passes() && length.allowed > kFinestAtOneWeight * size) {
    const Comparison small = length_at_small_weights(change, decay_rounding);
    if (small.decisive() && (!small.passes() || small.allowed < length.allowed)) length = small;
  }
  comparisons.push_back(length);
  return comparisons;
}

Comparisons compare_unrounded(const WeightChange& change) {
  const ChangeError error(change.after.to(at::kDouble) - change.before.to(at::kDouble),
                          change.truth);
  const ChangeError noise = noise_of(change);
  const double size = reference::l2_norm(change.truth);
  // A separate decay rounds its factor and the decayed weights, beside the sum.
  const int roundings = change.separate_decay > 0 ? 3 : 1;
  const double floor =
      roundings * unit_roundoff(at::kFloat) * (reference::l2_norm(change.before) + size) +
      change.element_error * size;
  return {{Stage::update, change.name, "direction", error.across,
           kNoiseMultiple * noise.across + floor, size},
          {Stage::update, change.name, "length", error.along,
           kNoiseMultiple * noise.along + floor + change.scalar_error * size, size}};
}

}  // namespace

Comparisons compare_change(const WeightChange& change) {
  Comparisons all = where_truth_is_finite(
      change.after.element_size() == 2 ? compare_rounded(change) : compare_unrounded(change));
  for (Comparison& each : all) {
    if (!each.passes())
      add_excerpt(each, change.after.to(at::kDouble) - change.before, change.truth);
  }
  return all;
}

}  // namespace twinstep
