#include "harness/replay/reference_replayer.h"

#include "harness/io/errors.h"
#include "harness/replay/blockwise.h"
#include "harness/replay/narrow_sums.h"
#include "harness/replay/noise_runs.h"
#include "reference/optimizers/optimizer.h"

#include <ATen/TensorOperators.h>

#include <bit>
#include <cmath>

namespace twinstep {
namespace {

constexpr double kAmpleHeadroom = 16;
constexpr int kMaxHalvings = 64;
constexpr size_t kNudgedRuns = 12;

bool is_finite(const reference::LossAndGradient& run) {
  return std::isfinite(run.loss) && std::isfinite(reference::global_norm(run.gradient));
}

// To 11 significant bits, over the whole range of fp32.
at::Tensor to_tf32(const at::Tensor& x) {
  const auto [fraction, exponent] = x.frexp();
  return fraction.to(at::kHalf).to(at::kFloat).ldexp(exponent);
}

// Up or down as the logit's own digits decide, so that equal rows move alike, as rounding has them.
at::Tensor nudged(const at::Tensor& logits, double share) {
  const auto [largest, index] = logits.detach().max(-1, /*keepdim=*/true);
  return logits.scatter_add(-1, index, share * largest * (1000 * largest).sin().sign());
}

// About half of the weights move by their last bit, as their other bits and the run decide.
TensorMap nudged(const TensorMap& weights, size_t run) {
  TensorMap moved = copy_as(weights, at::kFloat);
  const auto odd = static_cast<uint32_t>(0x9E3779B1 * (2 * run + 1));
  for (auto& [name, weight] : moved) {
    weight = weight.cpu().contiguous();
    for (float& each : std::span(weight.data_ptr<float>(), weight.numel())) {
      const auto bits = std::bit_cast<uint32_t>(each);
      each = std::bit_cast<float>(bits ^ (((bits ^ (bits >> 16)) * odd) >> 31));
    }
  }
  return moved;
}

}  // namespace

PlainRun ReferenceReplayer::replay(Link /*link*/, size_t run) {
  const reference::LossAndGradient found =
      run > 0 ? run_for_noise(run - 1)
              : reference_gradient(subject_.model, weights_, documents_, subject_.objective,
                                   {.dtype = at::kDouble});
  if (run == 0) needed_flops_ = found.needed_flops;
  return {found.loss_terms, found.gradient, found.loss};
}

// In a sharp softmax one rounding of forward may decide the whole error. Then four samples are all
// small by chance once in 200 steps, so a near miss in fp32 gets more, whose weights are nudged.
// With 16 samples that chance is about one in 100,000.
// A trace gets the usual ones in any case, and with them the allowances that a fault would meet.
Samples ReferenceReplayer::samples(Link link) const {
  if (link != Link::gradient) return {};
  const size_t usual = noise_runs(subject_.precision).size();
  return {subject_.sums_widely ? 1 : usual, usual,
          usual + (subject_.is_narrow() ? 0 : kNudgedRuns)};
}

reference::LossAndGradient ReferenceReplayer::run_at_precision(const TensorMap& weights,
                                                               reference::Arithmetic arithmetic,
                                                               double scale) const {
  const at::ScalarType dtype = dtype_of(subject_.precision);
  const bool wide = static_cast<bool>(arithmetic.round_operand);
  arithmetic.dtype = wide ? at::kFloat : dtype;
  arithmetic.device = subject_.device;
  return reference_gradient(subject_.model, wide ? copy_as(weights, dtype) : weights, documents_,
                            subject_.objective, arithmetic, scale);
}

bool ReferenceReplayer::has_ample_headroom() const {
  // A shared token gets the sum of the gradients of the documents that begin with it.
  std::map<int64_t, double> beginning_with;
  double most = 1;
  for (const Document& document : documents_)
    most = std::max(most, ++beginning_with[document.input_ids.front()]);
  return is_finite(run_at_precision(
      weights_, {}, loss_scale_ * kAmpleHeadroom * (subject_.shares_prefixes ? most : 1)));
}

reference::LossAndGradient ReferenceReplayer::run_for_noise(size_t number) const {
  if (number >= samples(Link::gradient).most) {
    // For a nearly certain target, 1 - p is made of the last bits of softmax's sum. Nudged weights
    // leave those as they were, so the sum gets one rounding of its own, up or down.
    const reference::Arithmetic arithmetic{
        .fused = number % 2 == 0, .softmax_sum_error = number % 4 < 2 ? 0x1p-24 : -0x1p-24};
    return run_at_precision(nudged(weights_, number), arithmetic, loss_scale_);
  }
  const at::ScalarType dtype = dtype_of(subject_.precision);
  const NoiseRun kind = noise_runs(subject_.precision)[number];
  if (kind.nudged_logits) {
    const double share = dtype == at::kBFloat16 ? 0x1p-9 : 0x1p-12;  // a typical rounding
    const auto nudge = [=](const at::Tensor& logits) { return nudged(logits, share); };
    return reference_gradient(
        subject_.model, weights_, documents_, subject_.objective,
        {.dtype = at::kFloat, .device = subject_.device, .change_logits = nudge});
  }
  NarrowSums narrow_sums;
  reference::Arithmetic arithmetic{.fused = kind.fused};
  if (subject_.tf32) arithmetic.round_operand = to_tf32;
  if (kind.wide_activations) {
    arithmetic.round_operand = [=](const at::Tensor& x) { return x.to(dtype).to(at::kFloat); };
  }
  if (!subject_.sums_widely) {
    arithmetic.observe_terms = [&](const std::string& name, const auto& rows, const auto& terms) {
      narrow_sums.add(name, rows, terms);
    };
  }

  // The reference keeps more in fp16 than a subject may, so it can overflow where that did not.
  double scale = loss_scale_ * kind.loss_factor;
  reference::LossAndGradient run = run_at_precision(weights_, arithmetic, scale);
  for (int halvings = 0; !is_finite(run); ++halvings) {
    if (dtype != at::kHalf || !std::isfinite(run.loss) || halvings == kMaxHalvings) {
      throw RunError(
          "no verdict: the reference is not finite in {} either, so the rounding noise "
          "cannot be measured; use a wider precision",
          name_of(subject_.precision));
    }
    narrow_sums = {};
    run = run_at_precision(weights_, arithmetic, scale /= 2);
  }

  narrow_sums.add_errors_to(run.gradient, 1 / scale);
  return run;
}

// With one class the whole gradient is zero in theory, since the terms of the logit's gradient
// cancel. They are of size 1, as is the gradient of a z-loss at a logit of 0.5.
double ReferenceReplayer::size_before_cancelling() const {
  if (subject_.model.vocab_size > 1) return 0;
  ObjectiveSpec objective = subject_.objective;
  objective.loss = Loss::cross_entropy;
  objective.z_loss += 1;
  const auto shifted = [](const at::Tensor& logits) { return logits - logits.detach() + 0.5; };
  return reference::global_norm(reference_gradient(subject_.model, weights_, documents_, objective,
                                                   {.change_logits = shifted})
                                    .gradient);
}

}  // namespace twinstep
