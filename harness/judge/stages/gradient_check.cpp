#include "harness/judge/stages/gradient_check.h"

#include "harness/judge/noise/allowance.h"
#include "harness/judge/stages/excerpt.h"
#include "reference/optimizers/optimizer.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace twinstep {
namespace {

bool has_finite_values(const PlainRun& run) {
  return std::isfinite(run.loss()) && std::isfinite(reference::global_norm(run.tensors));
}

}  // namespace

GradientCheck::GradientCheck(const Subject& subject, Replayer& replayer,
                             const std::set<std::string>& left_out)
    : subject_(subject),
      replayer_(replayer),
      reference_(dynamic_cast<const ReferenceReplayer*>(&replayer)),
      roundoff_(unit_roundoff(subject.tf32 ? at::kHalf : dtype_of(subject.precision))),
      truth_(replayer.replay(Link::gradient, 0)) {
  if (!subject.trained.empty()) truth_.tensors = only(truth_.tensors, subject.trained);
  for (const std::string& name : left_out) truth_.tensors.erase(name);
  true_norm_ = reference::global_norm(truth_.tensors);
}

GradientCheck::GradientCheck(const Subject& subject, Replayer& replayer, SumNoise noise)
    : GradientCheck(subject, replayer) {
  noise_.tensors = noise.tensors;
  // No run shows how the loss's own operators round. Each errs by under half a roundoff on average.
  noise_.loss = noise.weights / 2 * std::abs(truth_.loss());
  roundoff_ = noise.roundoff + 2 * noise.weights;
  sum_noise_ = std::move(noise);
}

// Each tensor's scale is judged too, since the noise of 16 bits would hide a factor of 1%.
Comparisons GradientCheck::compare_with_sum(const TensorMap& gradient,
                                            const SumNoise& noise) const {
  Comparisons all;
  for (const auto& [name, truth] : truth_.tensors) {
    const at::Tensor& found = gradient.at(name);
    const double norm = reference::l2_norm(truth);
    const double floor = (chain_roundoff(at::kFloat) + kNoiseMultiple * noise.weights) * norm;
    const double allowed = kNoiseMultiple * noise.tensors.at(name);
    all.push_back({Stage::gradient, name, "values", distance(found, truth), allowed + floor, norm});
    add_excerpt(all.back(), found, truth);
    if (norm == 0 || static_cast<double>(truth.numel()) * kNoiseAlongTruth * kNoiseAlongTruth < 1)
      continue;
    const double along = std::abs(inner_product(found, truth) / norm - norm);
    const double allowed_along = kNoiseAlongTruth * allowed + floor + noise.roundoff * norm;
    if (along > allowed_along)
      all.push_back({Stage::gradient, name, "scale", along, allowed_along, norm});
  }
  return where_truth_is_finite(std::move(all));
}

void GradientCheck::sample_noise() {
  ++noise_.runs;
  const PlainRun run =
      has_finite_values(truth_) ? replayer_.replay(Link::gradient, noise_.runs) : truth_;
  if (!has_finite_values(run)) {
    noise_.loss = noise_.scale = INFINITY;
    for (const auto& [name, truth] : truth_.tensors) noise_.tensors[name] = INFINITY;
    return;
  }

  // The terms' errors may cancel by chance, so their root sum of squares counts too.
  noise_.loss = std::max({noise_.loss, std::abs(run.loss() - truth_.loss()),
                          distance(run.loss_terms, truth_.loss_terms)});
  noise_.scale = std::max(noise_.scale, std::abs(scale_of(run.tensors) - 1));
  for (const auto& [name, truth] : truth_.tensors) {
    noise_.tensors[name] = std::max(noise_.tensors[name], distance(run.tensors.at(name), truth));
  }
}

Comparisons GradientCheck::within_noise(const std::function<Comparisons()>& compare) {
  const Samples samples = replayer_.samples(Link::gradient);
  while (noise_.runs < samples.at_hand) sample_noise();
  Comparisons comparisons = where_truth_is_finite(compare());
  while (wants_sample(comparisons, noise_.runs, samples.most, samples.near_miss)) {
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
  const double floor =
      rounding + chain_roundoff(at::kFloat) +
      chain_roundoff(subject_.sums_widely ? at::kFloat : dtype_of(subject_.precision)) *
          truth_.loss_terms.abs().sum().item<double>();
  return within_noise([&] {
    Comparison comparison{.stage = Stage::loss,
                          .quantity = "loss",
                          .error = std::abs(loss - truth_.loss()),
                          .allowed = kNoiseMultiple * noise_.loss + floor,
                          .size = truth_.loss()};
    if (!comparison.passes()) {
      comparison.hint =
          fmt::format("the loss is {:.7g}, and the reference's {:.7g}", loss, truth_.loss());
      comparison.excerpt = {{0, truth_.loss(), loss}};
    }
    return Comparisons{comparison};
  });
}

Comparisons GradientCheck::compare_gradient(const TensorMap& gradient) {
  if (sum_noise_) return compare_with_sum(gradient, *sum_noise_);
  double parameters = 0;
  for (const auto& [name, truth] : truth_.tensors) parameters += static_cast<double>(truth.numel());
  const double size =
      std::max(true_norm_, reference_ == nullptr ? 0 : reference_->size_before_cancelling());
  return within_noise([&] {
    Comparisons all;
    for (const auto& [name, truth] : truth_.tensors) {
      // A gradient that is zero in theory is left with the rounding of the terms that cancel in it.
      // Those are as large as the rest of the gradient, element for element.
      const double share = std::sqrt(static_cast<double>(truth.numel()) / parameters);
      const double floor = size * std::max(roundoff_ * share, chain_roundoff(at::kFloat));
      // A tensor of a few elements may round to nearly its true value in every sample, and to
      // several roundings from it when its terms are added in another order.
      const double norm = reference::l2_norm(truth);
      const double elements = std::max(static_cast<double>(truth.numel()), 1.0);
      const double unsampled = roundoff_ * std::max(kNoiseMultiple / std::sqrt(elements), 1.0);
      const double noise = std::max(kNoiseMultiple * noise_.tensors.at(name), unsampled * norm);
      all.push_back({Stage::gradient, name, "values", distance(gradient.at(name), truth),
                     noise + floor, norm});
      add_excerpt(all.back(), gradient.at(name), truth);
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
  for (const auto& [name, truth] : truth_.tensors)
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
