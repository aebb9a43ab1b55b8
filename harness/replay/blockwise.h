#pragma once

// The reference's gradient for models and documents of real size.

#include "reference/gradient.h"

namespace twinstep {

/// Of attention's scores, the judge holds this many at once.
inline constexpr int64_t kValuesAtOnce = 1 << 22;

/// The values that the textbook reference holds at once for the longest of these documents.
double reference_activations(const ModelSpec& model, const std::vector<Document>& documents);

/// As reference::loss_and_gradient, but with the weights and the activations of one block at a
/// time, which is computed again for backward.
reference::LossAndGradient gradient_by_blocks(const ModelSpec& spec, const TensorMap& weights,
                                              const std::vector<Document>& documents,
                                              const ObjectiveSpec& objective,
                                              reference::Arithmetic arithmetic,
                                              double loss_scale = 1,
                                              int64_t at_once = kValuesAtOnce);

/// The textbook way while that is small, and by blocks beyond. There the truth uses any GPU.
reference::LossAndGradient reference_gradient(const ModelSpec& spec, const TensorMap& weights,
                                              const std::vector<Document>& documents,
                                              const ObjectiveSpec& objective,
                                              reference::Arithmetic arithmetic,
                                              double loss_scale = 1);

}  // namespace twinstep
