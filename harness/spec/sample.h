#pragma once

// What a sampled step has beside the elements of its tensors (docs/how-it-works.md).

#include "harness/io/tensor_map.h"

#include <optional>
#include <vector>

namespace twinstep {

/// Of the whole gradient.
struct GradientNorm {
  double exact = 0;
  double in_fp32 = 0;  // as PyTorch finds it
};

struct Sample {
  // Sketches of whole tensors, by parameter.
  TensorMap gradient;
  TensorMap raw_gradient;
  TensorMap sum;  // of what the backward passes gave, each at its right weight

  std::map<std::string, double> noise;      // of adding that up in the gradient's format
  std::map<std::string, int64_t> elements;  // of the whole tensor
  std::vector<GradientNorm> norms;          // of `gradient`, and of `raw_gradient`
  std::optional<double> loss;               // by Twinstep's formula, from the subject's logits

  int64_t tokens = 0;    // of the step
  int64_t rows = 0;      // those at which the modules were judged that take each token alone,
  int64_t document = 0;  // and the modules that mix them
};

}  // namespace twinstep
