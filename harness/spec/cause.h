#pragma once

#include "harness/io/enum_names.h"

#include <cstdint>
#include <optional>

namespace twinstep {

/// Why a comparison failed, or what a warning is about. Users script against these names.
enum class Cause : uint8_t {
  // The weights of the loss's terms.
  mean_of_means,
  unequal_weights,
  not_divided,
  divided_twice,
  micro_batch_lost,
  labels_counted_before_shift,
  miscounted,
  scaled_after_backward,
  // The gradient.
  stale_gradient,
  no_gradient,
  wrong_scale,
  replicas_differ,
  // Modules.
  wrong_forward,
  wrong_backward,
  wrong_derivative,
  recomputed_differently,
  // The update.
  clipped_before_unscaling,
  wrong_norm,
  wrong_clipping,
  wrong_update_count,
  wrong_setting,
  not_copied_back,
  // Against a base or a declaration.
  data_differs,
  loss_differs,
  state_changed,
  // Laws.
  sees_future,
  crosses_documents,
  not_finite,
  buffer_updated_twice,
  buffers_differ,
  state_not_restored,
  wrong_labels,
  // Of a watched run's incidents.
  rate_jump,
  schedule_overrun,
  setting_changed,
  bad_data,
  wrong_computation,
  loss_jump,
  gradient_jump,
  update_jump,
  // Of warnings alone.
  wrong_loss_input,
  batch_broadcast,
  examples_repeat,
  placeholder_targets,
  short_step,
  sampler_temperature,
  sampler_truncation,
  sampler_stale_weights,
  not_trained,
  underflow,
  idle_clipping,
  eval_mode,
};

constexpr auto names_of(Cause) {
  return names(
      "mean-of-means", "unequal-weights", "not-divided", "divided-twice", "micro-batch-lost",
      "labels-counted-before-shift", "miscounted", "scaled-after-backward", "stale-gradient",
      "no-gradient", "wrong-scale", "replicas-differ", "wrong-forward", "wrong-backward",
      "wrong-derivative", "recomputed-differently", "clipped-before-unscaling", "wrong-norm",
      "wrong-clipping", "wrong-update-count", "wrong-setting", "not-copied-back", "data-differs",
      "loss-differs", "state-changed", "sees-future", "crosses-documents", "not-finite",
      "buffer-updated-twice", "buffers-differ", "state-not-restored", "wrong-labels", "rate-jump",
      "schedule-overrun", "setting-changed", "bad-data", "wrong-computation", "loss-jump",
      "gradient-jump", "update-jump", "wrong-loss-input", "batch-broadcast", "examples-repeat",
      "placeholder-targets", "short-step", "sampler-temperature", "sampler-truncation",
      "sampler-stale-weights", "not-trained", "underflow", "idle-clipping", "eval-mode");
}
static_assert(names_of(Cause{}).size() == static_cast<size_t>(Cause::eval_mode) + 1);

inline std::optional<Cause> cause_named(std::string_view name) {
  constexpr auto kAll = names_of(Cause{});
  for (size_t i = 0; i < kAll.size(); ++i) {
    if (kAll[i] == name) return static_cast<Cause>(i);
  }
  return std::nullopt;
}

}  // namespace twinstep
