#pragma once

#include "harness/spec/comparison.h"
#include "harness/spec/step_record.h"
#include "harness/spec/subject.h"
#include "reference/gradient.h"

#include <span>

namespace twinstep {

/// Judges a loss and a gradient from the subject's own weights and the step's raw documents.
/// It refers to its arguments. Unless it is given plain runs, it runs the reference in fp64 when it
/// is made.
class GradientCheck {
 public:
  GradientCheck(const Subject& subject, TensorMap weights, const std::vector<Document>& documents,
                double loss_scale, std::span<const PlainRun> plain_runs = {});

  /// Takes these tensors out of every comparison. Call it first.
  void leave_out(const std::set<std::string>& names);

  /// `rounding` is that of a loss which was logged with few digits.
  Comparisons compare_loss(double loss, double rounding = 0);
  /// It must have every parameter.
  Comparisons compare_gradient(const TensorMap& gradient);

  /// Whether fp16 would not overflow even at a much larger loss scale.
  bool has_ample_headroom() const;

  FlopCount needed_flops() const { return truth_.needed_flops; }

  // For hints.
  const Subject& subject() const { return subject_; }
  const TensorMap& weights() const { return weights_; }
  const std::vector<Document>& documents() const { return documents_; }
  bool uses_reference() const { return plain_runs_.empty(); }
  double loss_scale() const { return loss_scale_; }
  const TensorMap& truth() const { return truth_.gradient; }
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

  reference::LossAndGradient run_at_precision(const TensorMap& weights,
                                              reference::Arithmetic arithmetic, double scale) const;
  reference::LossAndGradient run_for_noise(size_t number) const;
  size_t noise_runs_available() const;
  bool has_another_run(const Comparison& worst) const;
  void sample_noise();
  Comparisons within_noise(const std::function<Comparisons()>& compare);
  double scale_allowance() const;
  double size_before_cancelling() const;

  const Subject& subject_;
  TensorMap weights_;  // frozen ones too
  const std::vector<Document>& documents_;
  double loss_scale_;
  std::span<const PlainRun> plain_runs_;
  at::ScalarType dtype_;
  double roundoff_;  // of what products read
  reference::LossAndGradient truth_;
  double true_norm_ = 0;
  Noise noise_;
};

}  // namespace twinstep
