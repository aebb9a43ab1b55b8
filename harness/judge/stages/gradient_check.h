#pragma once

#include "harness/replay/reference_replayer.h"
#include "harness/spec/comparison.h"

namespace twinstep {

/// Where the truth is a sum of what the subject's own passes gave, only adding them up errs.
struct SumNoise {
  std::map<std::string, double> tensors;
  double roundoff = 0;  // of the gradient's format
  double weights = 0;   // that of the passes' weights, which the truth has exact
};

/// Judges a loss and a gradient by a replayer's runs. It refers to its arguments, and asks for the
/// truth when it is made.
class GradientCheck {
 public:
  /// The tensors that are `left_out` are in no comparison.
  GradientCheck(const Subject& subject, Replayer& replayer,
                const std::set<std::string>& left_out = {});
  GradientCheck(const Subject& subject, Replayer& replayer, SumNoise noise);

  /// `rounding` is that of a loss which was logged with few digits.
  Comparisons compare_loss(double loss, double rounding = 0);
  /// It must have every parameter.
  Comparisons compare_gradient(const TensorMap& gradient);

  // For hints.
  const Subject& subject() const { return subject_; }
  /// Null unless the reference is the replayer.
  const ReferenceReplayer* reference() const { return reference_; }
  const TensorMap& truth() const { return truth_.tensors; }
  /// The multiple of the true gradient that is nearest to `gradient`.
  double scale_of(const TensorMap& gradient) const;
  /// How far rounding may move that multiple, relatively.
  double scale_doubt() const;

 private:
  /// The largest distances from the truth over the runs at the subject's precision so far.
  struct Noise {
    size_t runs = 0;
    double loss = 0;
    std::map<std::string, double> tensors;
    double scale = 0;  // of the whole gradient's projection on the truth
  };

  Comparisons compare_with_sum(const TensorMap& gradient, const SumNoise& noise) const;
  void sample_noise();
  Comparisons within_noise(const std::function<Comparisons()>& compare);
  double scale_allowance() const;

  const Subject& subject_;
  Replayer& replayer_;
  const ReferenceReplayer* reference_;
  double roundoff_;  // of what products read
  PlainRun truth_;
  double true_norm_ = 0;
  Noise noise_;
  std::optional<SumNoise> sum_noise_;
};

}  // namespace twinstep
