#include "harness/judge/stages/update_check.h"

#include "harness/io/paging.h"
#include "harness/judge/noise/allowance.h"
#include "harness/judge/stages/clipping.h"
#include "harness/judge/stages/exact.h"
#include "harness/judge/stages/weight_change.h"
#include "reference/optimizers/optimizer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <fmt/format.h>

#include <cmath>
#include <limits>

namespace twinstep {
namespace {

using reference::l2_norm;

constexpr double kFloatRoundoff = 0x1p-24;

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

// An 8-bit code of bitsandbytes' kind has gaps of up to 1/64 of its block's largest value.
double quantization_error(const at::Tensor& slot, int64_t block) {
  const int64_t padding = (block - slot.numel() % block) % block;
  const at::Tensor blocks = at::constant_pad_nd(slot.flatten(), {0, padding}).view({-1, block});
  return l2_norm(blocks.abs().amax(1)) * std::sqrt(block) / 128;
}

// The relative error of the scalars that multiply a whole update.
double scalar_error(const ParameterGroup& group, const at::Tensor& weight,
                    const reference::TensorStep& truth, bool sums_widely) {
  const OptimizerSpec& spec = group.optimizer;
  if (spec.algorithm == Algorithm::lamb && !sums_widely)
    return beta_error(spec) + narrow_norm_error(weight) + narrow_norm_error(truth.direction);
  if (spec.algorithm == Algorithm::adafactor) {
    return narrow_norm_error(weight) + narrow_norm_error(truth.change) +
           chain_roundoff(weight.scalar_type());
  }
  // Each iteration's rounding moves all singular values alike.
  if (spec.algorithm == Algorithm::muon)
    return static_cast<double>(spec.muon.iterations + 1) * unit_roundoff(at::kBFloat16);
  return beta_error(spec);
}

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

double beta_error(const OptimizerSpec& spec) {
  if (spec.slots().size() < 2) return 0;  // no Adam
  return kFloatRoundoff / (1 - spec.beta1) + kFloatRoundoff / (1 - spec.beta2);
}

void UpdateCheck::start_from(const OptimizerState& state) {
  for (const auto& [slot, tensors] : state.slots) {
    for (const auto& [name, tensor] : tensors)
      true_slots_[name][slot] = noisy_slots_[name][slot] = tensor;
  }
}

ParameterGroup UpdateCheck::group_of(const StepRecord& record, const std::string& name) const {
  ParameterGroup group = record.group_of(name, subject_.optimizer);
  if (change_) change_(group);
  return group;
}

// Those that are carried for this tensor, and zeros for the others.
TensorMap UpdateCheck::slots_from(const std::map<std::string, TensorMap>& carried,
                                  const OptimizerSpec& spec, const std::string& name,
                                  const at::Tensor& weight) {
  TensorMap slots = reference::first_slots(spec, weight);
  if (!carried.contains(name)) return slots;
  for (const auto& [slot, tensor] : carried.at(name)) slots[slot] = tensor;
  return slots;
}

// How far off the subject's norm of this gradient may be.
double UpdateCheck::norm_error(const TensorMap& gradient, double total) const {
  double error = 0;
  for (const auto& [name, tensor] : gradient) {
    const double narrow = subject_.sums_widely ? 0 : narrow_norm_error(tensor);
    // In 16 bits each tensor's norm is rounded, and then the norm of those.
    const double rounding =
        std::max(chain_roundoff(at::kFloat), 2 * unit_roundoff(tensor.scalar_type()));
    error += (narrow + rounding) * std::pow(l2_norm(tensor), 2);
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
      group_of(record, record.groups.empty() ? "" : record.groups.begin()->first).optimizer;
  if (!spec.clip_norm) return {};
  // A reported norm has been judged, and is this stage's input.
  const auto reported =
      record.observed.applied_gradient.empty() ? record.summary.grad_norm : std::nullopt;
  const double exact = reference::global_norm(record.applied_gradient());
  const double used = reported.value_or(exact);
  double error = reported ? 0 : norm_error(record.applied_gradient(), exact);
  if (!subject_.sums_widely) error += kClipEpsilon;
  const double factor = reference::clip_factor(spec, used);
  return {factor, 1 - reference::clip_factor(spec, used + error) / factor};
}

Comparisons UpdateCheck::compare_update(const StepRecord& record, const TensorMap& weights,
                                        int64_t update) {
  const Clip clip = clip_of(record);
  Comparisons comparisons;
  for (const auto& [name, weight] : weights) {
    if (record.groups.empty() || record.groups.contains(name)) {
      if (!group_of(record, name).unknown)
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
  return where_truth_is_finite(std::move(comparisons));
}

UpdateCheck UpdateCheck::with(std::function<void(ParameterGroup&)> change) const {
  UpdateCheck other = *this;
  other.change_ = std::move(change);
  return other;
}

at::Tensor UpdateCheck::true_change(const StepRecord& record, const std::string& name,
                                    const at::Tensor& weight, int64_t update) const {
  const at::Tensor clipped =
      record.applied_gradient().at(name).to(at::kDouble) * clip_of(record).factor;
  const ParameterGroup group = group_of(record, name);
  const OptimizerSpec& spec = group.optimizer;
  return reference::step_tensor(spec, name, group.update.value_or(update), spec.lr, weight, clipped,
                                copy_as(slots_from(true_slots_, spec, name, weight), at::kDouble))
      .change;
}

void UpdateCheck::compare_tensor(const StepRecord& record, const std::string& name,
                                 const at::Tensor& weight, int64_t number, const Clip& clip,
                                 Comparisons& comparisons) {
  const ParameterGroup group = group_of(record, name);
  const OptimizerSpec& spec = group.optimizer;
  const at::Tensor& updated = record.after.weights.at(name);
  const auto step_in = [&](at::ScalarType dtype, const OptimizerSpec& constants, double factor,
                           TensorMap slots) {
    for (auto& [slot, tensor] : slots) tensor = tensor.to(dtype);
    return reference::step_tensor(constants, name, group.update.value_or(number), constants.lr,
                                  weight.to(dtype),
                                  record.applied_gradient().at(name).to(dtype) * factor, slots);
  };
  // The master weights are stored in the format that the optimizer computed in.
  const at::ScalarType master = updated.dtype() == at::kBFloat16 ? at::kBFloat16 : at::kFloat;
  const TensorMap earlier = slots_from(true_slots_, spec, name, weight);
  const auto truth = step_in(at::kDouble, spec, clip.factor, earlier);
  const auto noisy_step = [&](double decay_factor) {
    OptimizerSpec constants = with_rounded_constants(spec);
    constants.weight_decay *= decay_factor;
    return step_in(master, constants, clip.factor * (1 - clip.doubt),
                   slots_from(noisy_slots_, spec, name, weight));
  };
  auto noisy = noisy_step(1);
  // Where Adam's g + decay * w cancels, a rounding of the product decides the sign of a whole step.
  if (spec.algorithm == Algorithm::adam && master == at::kBFloat16) {
    for (const int sign : {-1, 1}) {
      const at::Tensor other = noisy_step(1 + sign * 2 * unit_roundoff(master)).change;
      if (distance(other, truth.change) > distance(noisy.change, truth.change))
        noisy.change = other;
    }
  }

  // A recorded slot is judged, and is then the next update's input.
  for (const auto& [slot, true_value] : truth.slots) {
    const TensorMap& all = record.after.slot(slot);
    const bool recorded = all.contains(name);
    const at::Tensor& noisy_value = noisy.slots.at(slot);
    if (recorded) {
      Comparison& comparison = comparisons.emplace_back(
          compare_slot(name, slot, all.at(name), true_value, noisy_value, earlier.at(slot)));
      if (group.state_block)
        comparison.allowed += quantization_error(true_value, *group.state_block);
    }
    true_slots_[name][slot] = recorded ? all.at(name) : lasting_copy(true_value, at::kDouble);
    noisy_slots_[name][slot] = recorded ? all.at(name) : lasting_copy(noisy_value, master);
  }

  const double decay = spec.lr * spec.decay_of(name);
  const bool decays_apart = spec.algorithm == Algorithm::adamw ||
                            spec.algorithm == Algorithm::muon ||
                            spec.algorithm == Algorithm::adafactor;
  // On a GPU, bitsandbytes decays the weights after its step, and so the step too.
  const double order = group.state_block ? decay : 0;
  std::ranges::move(
      compare_change({.name = name,
                      .before = weight,
                      .after = updated,
                      .truth = truth.change,
                      .noisy = noisy.change,
                      .separate_decay = decays_apart ? decay : 0,
                      .element_error = chain_roundoff(master) + carried_doubt_ + order,
                      .scalar_error = scalar_error(group, weight, truth, subject_.sums_widely),
                      .iterated = spec.algorithm == Algorithm::muon}),
      std::back_inserter(comparisons));
}

}  // namespace twinstep
