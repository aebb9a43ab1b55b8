#include "harness/judge/stages/update_check.h"

#include "harness/judge/noise/allowance.h"
#include "harness/judge/stages/exact.h"
#include "reference/optimizers/optimizer.h"

#include <ATen/TensorOperators.h>
#include <fmt/format.h>

#include <cmath>
#include <limits>

namespace twinstep {
namespace {

using reference::l2_norm;

constexpr double kFloatRoundoff = 0x1p-24;
constexpr double kTorchClipEpsilon = 1e-6;  // clip_grad_norm_ adds this to the norm

// A beta that is rounded to fp32 moves 1 - beta, and the bias corrections, by this much of itself.
double beta_error(const OptimizerSpec& spec) {
  return kFloatRoundoff / (1 - spec.beta1) + kFloatRoundoff / (1 - spec.beta2);
}

// The constants as another library may hold them. Rounded betas scale Adam's step by up to
// `beta_error`. That turns the update's direction as much as scaling eps and the decay does.
OptimizerSpec with_rounded_constants(OptimizerSpec spec) {
  const double factor = 1 + beta_error(spec);
  spec.eps *= factor;
  spec.weight_decay *= factor;
  spec.beta1 += std::min(kFloatRoundoff, (1 - spec.beta1) / 2);
  spec.beta2 += std::min(kFloatRoundoff, (1 - spec.beta2) / 2);
  return spec;
}

/// The error of a change of weights, split along the true change and across it.
struct ChangeError {
  ChangeError(const at::Tensor& change, const at::Tensor& truth) {
    const at::Tensor error = change.to(at::kDouble) - truth;
    const double size = l2_norm(truth);
    const double signed_along = size == 0 ? 0 : inner_product(error, truth) / size;
    along = std::abs(signed_along);
    across = l2_norm(size == 0 ? error : error.sub(truth, signed_along / size));
  }

  double along;
  double across;
};

Comparison compare_slot(const std::string& name, const std::string& slot, const at::Tensor& found,
                        const at::Tensor& truth, const at::Tensor& noisy,
                        const at::Tensor& earlier) {
  // Relative to the earlier value too, since the new gradient may cancel it.
  const double rounding = chain_roundoff(found.scalar_type()) * (l2_norm(truth) + l2_norm(earlier));
  const double underflow = std::numeric_limits<float>::min() * std::sqrt(truth.numel());
  return {Stage::update,
          name,
          slot,
          distance(found, truth),
          kNoiseMultiple * distance(noisy, truth) + rounding + underflow,
          l2_norm(truth)};
}

}  // namespace

void UpdateCheck::start_from(const OptimizerState& state) {
  for (const auto& [slot, tensors] : state.slots) {
    for (const auto& [name, tensor] : tensors) {
      const TensorMap own = state.slots_of(name);
      if (own.size() == subject_.optimizer.slots().size())
        true_slots_[name] = noisy_slots_[name] = own;
    }
  }
}

std::pair<OptimizerSpec, int64_t> UpdateCheck::settings_of(const StepRecord& record,
                                                           const std::string& name,
                                                           int64_t update) const {
  const auto found = record.groups.find(name);
  ParameterGroup group =
      found != record.groups.end() ? *found->second : ParameterGroup{subject_.optimizer};
  if (found == record.groups.end()) group.optimizer.lr = record.summary.lr;
  if (change_) change_(group.optimizer);
  return {group.optimizer, group.update.value_or(update)};
}

// How far off the subject's norm of this gradient may be.
double UpdateCheck::norm_error(const TensorMap& gradient, double total) const {
  double error = 0;
  for (const auto& [name, tensor] : gradient) {
    const double narrow = subject_.sums_widely ? 0 : narrow_norm_error(tensor);
    error += (narrow + chain_roundoff(tensor.scalar_type())) * std::pow(l2_norm(tensor), 2);
  }
  return total == 0 ? 0 : error / total;
}

Comparison UpdateCheck::compare_norm(const TensorMap& gradient, double reported_norm) const {
  const double truth = reference::global_norm(gradient);
  return {.stage = Stage::grad_norm,
          .quantity = "norm",
          .error = std::abs(reported_norm - truth),
          .allowed = norm_error(gradient, truth),
          .size = truth};
}

UpdateCheck::Clip UpdateCheck::clip_of(const StepRecord& record) const {
  const OptimizerSpec spec =
      settings_of(record, record.groups.empty() ? "" : record.groups.begin()->first, 0).first;
  if (!spec.clip_norm) return {};
  // A reported norm has been judged, and is this stage's input.
  const double exact = reference::global_norm(record.gradient);
  const double used = record.summary.grad_norm.value_or(exact);
  double error = record.summary.grad_norm ? 0 : norm_error(record.gradient, exact);
  if (!subject_.sums_widely) error += kTorchClipEpsilon;
  const double factor = reference::clip_factor(spec, used);
  return {factor, 1 - reference::clip_factor(spec, used + error) / factor};
}

Comparisons UpdateCheck::compare_update(const StepRecord& record, const TensorMap& weights,
                                        int64_t update) {
  const Clip clip = clip_of(record);
  Comparisons comparisons;
  for (const auto& [name, weight] : weights) {
    if (record.groups.empty() || record.groups.contains(name)) {
      compare_tensor(record, name, weight, update, clip, comparisons);
    } else {
      comparisons.push_back(compare_exactly(Stage::update, "weights that are in no group",
                                            record.after.weights, {{name, weight}}));
    }
  }
  const bool recorded = std::ranges::none_of(subject_.optimizer.slots(), [&](const auto& slot) {
    return record.after.slot(slot).empty();
  });
  carried_doubt_ = recorded ? 0 : std::max(carried_doubt_, clip.doubt);
  return comparisons;
}

UpdateCheck UpdateCheck::with(std::function<void(OptimizerSpec&)> change) const {
  UpdateCheck other = *this;
  other.change_ = std::move(change);
  return other;
}

at::Tensor UpdateCheck::true_change(const StepRecord& record, const std::string& name,
                                    const at::Tensor& weight, int64_t update) const {
  const at::Tensor clipped = record.gradient.at(name).to(at::kDouble) * clip_of(record).factor;
  const auto [spec, number] = settings_of(record, name, update);
  const TensorMap slots =
      true_slots_.contains(name) ? true_slots_.at(name) : reference::first_slots(spec, weight);
  return reference::step_tensor(spec, name, number, spec.lr, weight, clipped,
                                copy_as(slots, at::kDouble))
      .change;
}

void UpdateCheck::compare_tensor(const StepRecord& record, const std::string& name,
                                 const at::Tensor& weight, int64_t number, const Clip& clip,
                                 Comparisons& comparisons) {
  const auto [spec, update] = settings_of(record, name, number);
  const at::Tensor& updated = record.after.weights.at(name);
  const auto step_in = [&](at::ScalarType dtype, const OptimizerSpec& constants, double factor,
                           TensorMap slots) {
    for (auto& [slot, tensor] : slots) tensor = tensor.to(dtype);
    return reference::step_tensor(constants, name, update, constants.lr, weight.to(dtype),
                                  record.gradient.at(name).to(dtype) * factor, slots);
  };
  // The master weights are stored in the format that the optimizer computed in.
  const at::ScalarType master = updated.dtype() == at::kBFloat16 ? at::kBFloat16 : at::kFloat;
  TensorMap& true_slots = true_slots_[name];
  TensorMap& noisy_slots = noisy_slots_[name];
  if (true_slots.empty()) true_slots = noisy_slots = reference::first_slots(spec, weight);
  const auto truth = step_in(at::kDouble, spec, clip.factor, true_slots);
  const auto noisy =
      step_in(master, with_rounded_constants(spec), clip.factor * (1 - clip.doubt), noisy_slots);

  // A recorded slot is judged, and is then the next update's input.
  for (const auto& [slot, true_value] : truth.slots) {
    const TensorMap& recorded = record.after.slot(slot);
    const at::Tensor& noisy_value = noisy.slots.at(slot);
    if (!recorded.empty()) {
      comparisons.push_back(compare_slot(name, slot, recorded.at(name), true_value, noisy_value,
                                         true_slots.at(slot)));
    }
    true_slots[slot] = recorded.empty() ? true_value : recorded.at(name);
    noisy_slots[slot] = recorded.empty() ? noisy_value : recorded.at(name);
  }

  // Direction and length are judged apart. The length takes up every error in a scalar, such as a
  // narrowly summed norm in the trust ratio, and would hide a wrong direction behind that.
  const ChangeError error(updated.to(at::kDouble) - weight.to(at::kDouble), truth.change);
  const ChangeError noise(noisy.change, truth.change);
  const double size = l2_norm(truth.change);
  // torch.optim.AdamW rounds 1 - lr * decay, the decayed weights and the sum; LAMB only the sum.
  const bool lamb = spec.algorithm == Algorithm::lamb;
  const int roundings = !lamb && spec.decay_of(name) > 0 ? 3 : 1;
  const double floor = roundings * unit_roundoff(updated.scalar_type()) * (l2_norm(weight) + size) +
                       (chain_roundoff(master) + carried_doubt_) * size;
  double scalar_error = beta_error(spec);
  if (lamb && !subject_.sums_widely) {
    scalar_error += narrow_norm_error(weight) + narrow_norm_error(truth.direction);
  }

  comparisons.push_back({Stage::update, name, "direction", error.across,
                         kNoiseMultiple * noise.across + floor, size});
  comparisons.push_back({Stage::update, name, "length", error.along,
                         kNoiseMultiple * noise.along + floor + scalar_error * size, size});
}

}  // namespace twinstep
