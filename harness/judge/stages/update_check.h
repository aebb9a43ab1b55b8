#pragma once

#include "harness/spec/comparison.h"
#include "harness/spec/step_record.h"
#include "harness/spec/subject.h"
#include "reference/optimizers/optimizer.h"

namespace twinstep {

/// A beta that is rounded to fp32 moves 1 - beta, and the bias corrections, by this much of itself.
double beta_error(const OptimizerSpec& spec);

/// Judges the optimizer from the subject's own gradient, weights and earlier slots. Where the
/// records lack a slot, it carries its own from their gradients.
class UpdateCheck {
 public:
  explicit UpdateCheck(Subject subject) : subject_(std::move(subject)) {}

  /// Where the first record does not begin from slots of zero.
  void start_from(const OptimizerState& state);

  Comparison compare_norm(const TensorMap& gradient, double reported_norm) const;

  /// Update number `update`, from 1, of `weights`. The record must have every parameter's gradient
  /// and new weights. Tensors whose algorithm is unknown are passed over.
  Comparisons compare_update(const StepRecord& record, const TensorMap& weights, int64_t update);

  // For hints, which try other explanations.
  const OptimizerSpec& optimizer() const { return subject_.optimizer; }
  UpdateCheck with(std::function<void(ParameterGroup&)> change) const;
  UpdateCheck without_slots() const { return UpdateCheck(subject_); }
  /// What that update should add to one tensor, in fp64.
  at::Tensor true_change(const StepRecord& record, const std::string& name,
                         const at::Tensor& weight, int64_t update) const;

 private:
  /// What clipping multiplied the gradient by, and how far off the subject's factor may be.
  struct Clip {
    double factor = 1;
    double doubt = 0;
  };

  ParameterGroup group_of(const StepRecord& record, const std::string& name) const;
  static TensorMap slots_from(const std::map<std::string, TensorMap>& carried,
                              const OptimizerSpec& spec, const std::string& name,
                              const at::Tensor& weight);
  double norm_error(const TensorMap& gradient, double total) const;
  Clip clip_of(const StepRecord& record) const;
  void compare_tensor(const StepRecord& record, const std::string& name, const at::Tensor& weight,
                      int64_t number, const Clip& clip, Comparisons& comparisons);

  Subject subject_;
  std::function<void(ParameterGroup&)> change_;
  // By parameter, then by slot: in fp64, and as the subject's precision would have them.
  std::map<std::string, TensorMap> true_slots_;
  std::map<std::string, TensorMap> noisy_slots_;
  double carried_doubt_ = 0;  // relative error of earlier clip factors, in unrecorded slots
};

}  // namespace twinstep
