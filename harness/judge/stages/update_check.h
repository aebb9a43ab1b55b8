#pragma once

#include "harness/spec/step_record.h"
#include "harness/spec/comparison.h"
#include "harness/spec/subject.h"
#include "reference/optimizers/optimizer.h"

namespace twinstep {

/// Judges the optimizer from the subject's own gradient, weights and earlier moments. Where the
/// records hold no moments, it carries its own from their gradients.
class UpdateCheck {
 public:
  explicit UpdateCheck(Subject subject) : subject_(std::move(subject)) {}

  /// Where the first record does not begin from moments of zero.
  void start_from(const TensorMap& m, const TensorMap& v);

  Comparison compare_norm(const TensorMap& gradient, double reported_norm) const;

  /// Update number `update`, from 1, of `weights`. The record must have every parameter's gradient
  /// and new weights, and either all of a moment or none.
  Comparisons compare_update(const StepRecord& record, const TensorMap& weights, int64_t update);

  // For hints, which try other explanations.
  const OptimizerSpec& optimizer() const { return subject_.optimizer; }
  UpdateCheck with(std::function<void(OptimizerSpec&)> change) const;
  UpdateCheck without_moments() const { return UpdateCheck(subject_); }
  /// What that update should add to one tensor, in fp64.
  at::Tensor true_change(const StepRecord& record, const std::string& name,
                         const at::Tensor& weight, int64_t update) const;

 private:
  struct Moments {
    at::Tensor m;
    at::Tensor v;
  };
  /// What clipping multiplied the gradient by, and how far off the subject's factor may be.
  struct Clip {
    double factor = 1;
    double doubt = 0;
  };

  /// A tensor's settings in this step, with its rate as `lr`, and its number for the update.
  std::pair<OptimizerSpec, int64_t> settings_of(const StepRecord& record, const std::string& name,
                                                int64_t update) const;
  double norm_error(const TensorMap& gradient, double total) const;
  Clip clip_of(const StepRecord& record) const;
  void compare_tensor(const StepRecord& record, const std::string& name, const at::Tensor& weight,
                      int64_t number, const Clip& clip, Comparisons& comparisons);

  Subject subject_;
  std::function<void(OptimizerSpec&)> change_;
  std::map<std::string, Moments> true_moments_;
  std::map<std::string, Moments> noisy_moments_;
  double carried_doubt_ = 0;  // of the clip factors inside moments that were not recorded
};

}  // namespace twinstep
