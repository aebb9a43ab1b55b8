#include "harness/judge/stages/gradient_check.h"

#include "harness/io/errors.h"
#include "harness/judge/noise/allowance.h"
#include "harness/judge/noise/narrow_sums.h"
#include "harness/judge/noise/noise_runs.h"
#include "harness/judge/stages/blockwise.h"
#include "harness/judge/stages/exact.h"
#include "reference/optimizers/optimizer.h"

#include <ATen/TensorOperators.h>

#include <algorithm>
#include <bit>
#include <cmath>

namespace twinstep {
namespace {

constexpr double kAmpleHeadroom = 16;
constexpr int kMaxHalvings = 64;
constexpr size_t kNudgedRuns = 12;
constexpr double kNearMiss = 4;  // allowances

bool is_finite(const reference::LossAndGradient& run) {
  return std::isfinite(run.loss) && std::isfinite(reference::global_norm(run.gradient));
}

reference::LossAndGradient from_record(const PlainRun& run) {
  return {run.loss_terms.sum().item<double>(), run.loss_terms, run.gradient};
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

GradientCheck::GradientCheck(const Subject& subject, TensorMap weights,
                             const std::vector<Document>& documents, double loss_scale,
                             std::span<const PlainRun> plain_runs)
    : subject_(subject),
      weights_(std::move(weights)),
      documents_(documents),
      loss_scale_(loss_scale),
      plain_runs_(plain_runs),
      dtype_(dtype_of(subject.precision)),
      roundoff_(unit_roundoff(subject.tf32 ? at::kHalf : dtype_)),
      truth_(plain_runs.empty() ? reference_gradient(subject.model, weights_, documents,
                                                     subject.objective, {.dtype = at::kDouble})
                                : from_record(plain_runs[0])) {
  if (!subject.trained.empty()) truth_.gradient = only(truth_.gradient, subject.trained);
  true_norm_ = reference::global_norm(truth_.gradient);
}

void GradientCheck::leave_out(const std::set<std::string>& names) {
  for (const std::string& name : names) truth_.gradient.erase(name);
  if (!names.empty()) true_norm_ = reference::global_norm(truth_.gradient);
}

reference::LossAndGradient GradientCheck::run_at_precision(const TensorMap& weights,
                                                           reference::Arithmetic arithmetic,
                                                           double scale) const {
  const bool wide = static_cast<bool>(arithmetic.round_operand);
  arithmetic.dtype = wide ? at::kFloat : dtype_;
  arithmetic.device = subject_.device;
  return reference_gradient(subject_.model, wide ? copy_as(weights, dtype_) : weights, documents_,
                            subject_.objective, arithmetic, scale);
}

bool GradientCheck::has_ample_headroom() const {
  return is_finite(run_at_precision(weights_, {}, loss_scale_ * kAmpleHeadroom));
}

size_t GradientCheck::noise_runs_available() const {
  if (!plain_runs_.empty()) return plain_runs_.size() - 1;
  return noise_runs(subject_.precision).size();
}

reference::LossAndGradient GradientCheck::run_for_noise(size_t number) const {
  if (number >= noise_runs_available())
    return run_at_precision(nudged(weights_, number), {.fused = number % 2 == 0}, loss_scale_);
  const NoiseRun kind = noise_runs(subject_.precision)[number];
  if (kind.nudged_logits) {
    const auto nudge = [this](const at::Tensor& logits) { return nudged(logits, roundoff_ / 2); };
    return reference_gradient(
        subject_.model, weights_, documents_, subject_.objective,
        {.dtype = at::kFloat, .device = subject_.device, .change_logits = nudge});
  }
  NarrowSums narrow_sums;
  reference::Arithmetic arithmetic{.fused = kind.fused};
  if (subject_.tf32) arithmetic.round_operand = to_tf32;
  if (kind.wide_activations) {
    arithmetic.round_operand = [this](const at::Tensor& x) { return x.to(dtype_).to(at::kFloat); };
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
    if (dtype_ != at::kHalf || !std::isfinite(run.loss) || halvings == kMaxHalvings) {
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

void GradientCheck::sample_noise() {
  const size_t number = noise_.runs++;
  const auto run = !is_finite(truth_)    ? truth_
                   : plain_runs_.empty() ? run_for_noise(number)
                                         : from_record(plain_runs_[number + 1]);
  if (!is_finite(run)) {
    noise_.loss = noise_.scale = INFINITY;
    for (const auto& [name, truth] : truth_.gradient) noise_.tensors[name] = INFINITY;
    return;
  }

  // The terms' errors may cancel by chance, so their root sum of squares counts too.
  noise_.loss = std::max(
      {noise_.loss, std::abs(run.loss - truth_.loss), distance(run.loss_terms, truth_.loss_terms)});
  noise_.scale = std::max(noise_.scale, std::abs(scale_of(run.gradient) - 1));
  for (const auto& [name, truth] : truth_.gradient) {
    noise_.tensors[name] = std::max(noise_.tensors[name], distance(run.gradient.at(name), truth));
  }
}

// In a sharp softmax one rounding of forward may decide the whole error. Then four samples are all
// small by chance once in 200 steps, so a near miss in fp32 gets more, whose weights are nudged.
bool GradientCheck::has_another_run(const Comparison& worst) const {
  const bool nudges =
      uses_reference() && !subject_.is_narrow() && worst.error < kNearMiss * worst.allowed;
  return noise_.runs < noise_runs_available() + (nudges ? kNudgedRuns : 0);
}

// Another run can only widen an allowance, so our own trainer gets it only when the verdict may
// depend on it. A trace gets them all, and with them the allowances that a fault would meet.
Comparisons GradientCheck::within_noise(const std::function<Comparisons()>& compare) {
  while (noise_.runs < (subject_.sums_widely ? 1 : noise_runs_available())) sample_noise();
  Comparisons comparisons = where_truth_is_finite(compare());
  while (!all_pass(comparisons) && has_another_run(*worst_of(comparisons))) {
    sample_noise();
    comparisons = where_truth_is_finite(compare());
  }
  return comparisons;
}

Comparisons GradientCheck::compare_loss(double loss, double rounding) {
  if (!std::isfinite(loss)) {
    return {unusable(Stage::loss, "loss", "the loss is not finite")};
  }
  // A target's loss is a difference of numbers of size 1 or more, however small it is itself.
  const double floor = rounding + chain_roundoff(at::kFloat) +
                       chain_roundoff(subject_.sums_widely ? at::kFloat : dtype_) *
                           truth_.loss_terms.abs().sum().item<double>();
  return within_noise([&] {
    Comparison comparison{.stage = Stage::loss,
                          .quantity = "loss",
                          .error = std::abs(loss - truth_.loss),
                          .allowed = kNoiseMultiple * noise_.loss + floor,
                          .size = truth_.loss};
    if (!comparison.passes()) {
      comparison.hint =
          fmt::format("the loss is {:.7g}, and the reference's {:.7g}", loss, truth_.loss);
    }
    return Comparisons{comparison};
  });
}

// With one class the whole gradient is zero in theory, since the terms of the logit's gradient
// cancel. They are of size 1, as is the gradient of a z-loss at a logit of 0.5.
double GradientCheck::size_before_cancelling() const {
  if (!uses_reference() || subject_.model.vocab_size > 1) return true_norm_;
  ObjectiveSpec objective = subject_.objective;
  objective.z_loss += 1;
  const auto shifted = [](const at::Tensor& logits) { return logits - logits.detach() + 0.5; };
  return std::max(true_norm_,
                  reference::global_norm(reference_gradient(subject_.model, weights_, documents_,
                                                            objective, {.change_logits = shifted})
                                             .gradient));
}

Comparisons GradientCheck::compare_gradient(const TensorMap& gradient) {
  double parameters = 0;
  for (const auto& [name, truth] : truth_.gradient)
    parameters += static_cast<double>(truth.numel());
  const double size = size_before_cancelling();
  return within_noise([&] {
    Comparisons all;
    for (const auto& [name, truth] : truth_.gradient) {
      // A gradient that is zero in theory is left with the rounding of the terms that cancel in it.
      // Those are as large as the rest of the gradient, element for element.
      const double share = std::sqrt(static_cast<double>(truth.numel()) / parameters);
      const double floor = size * std::max(roundoff_ * share, chain_roundoff(at::kFloat));
      all.push_back({Stage::gradient, name, "values", distance(gradient.at(name), truth),
                     kNoiseMultiple * noise_.tensors.at(name) + floor, reference::l2_norm(truth)});
    }
    if (roundoff_ > unit_roundoff(at::kFloat) && true_norm_ > 0) {
      all.push_back({.stage = Stage::gradient,
                     .quantity = "scale",
                     .error = std::abs(scale_of(gradient) - 1),
                     .allowed = scale_allowance(),
                     .size = 1});
    }
    return all;
  });
}

double GradientCheck::scale_of(const TensorMap& gradient) const {
  if (true_norm_ == 0) return 1;
  double product = 0;
  for (const auto& [name, truth] : truth_.gradient)
    product += inner_product(gradient.at(name), truth);
  return product / (true_norm_ * true_norm_);
}

// In 16 bits an error of 2% in scale hides in a tensor's noise. But noise points every way, and
// averages out over the targets when the whole gradient is projected on the truth. What does not
// average out is the rounding of a factor that all targets share, such as 1 / their number.
double GradientCheck::scale_allowance() const {
  double squares = 0;
  for (const auto& [name, noise] : noise_.tensors) squares += noise * noise;
  const double averaged =
      std::sqrt(squares / static_cast<double>(std::max<int64_t>(truth_.loss_terms.numel(), 1))) /
      true_norm_;
  return kNoiseMultiple * std::max(noise_.scale, averaged) + 2 * roundoff_;
}

double GradientCheck::scale_doubt() const {
  return true_norm_ > 0 ? scale_allowance() + chain_roundoff(at::kFloat) : 1;
}

}  // namespace twinstep
