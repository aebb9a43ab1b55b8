#pragma once

#include "harness/spec/precision.h"

#include <vector>

namespace twinstep {

/// One way to compute a step at the subject's precision, which gives one sample of the noise.
///
/// In a step of a few tokens a few roundings decide the error, and one sample says little. So the
/// runs differ in their operators, and in a factor on the loss that makes backward round elsewhere.
struct NoiseRun {
  bool fused;
  double loss_factor;
  /// As mixed precision keeps them. Rounded activations may by chance cancel the rounding of the
  /// weights, which every trainer shares.
  bool wide_activations;
  /// In fp32, with each row's largest logit off by a typical rounding. Once a model knows its data,
  /// that one rounding at a few targets decides the error, and every other run may be lucky in it.
  bool nudged_logits;
};

/// From harness/python/twinstep/noise_runs.json, which the recorder reads for its plain runs.
std::vector<NoiseRun> noise_runs(Precision precision);

}  // namespace twinstep
