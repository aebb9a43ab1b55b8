#pragma once

// What a trainer's own code does to the gradient between backward and the optimizer.

#include "harness/spec/step_record.h"

namespace twinstep {

/// The changes before PyTorch's clipping, or those after it, once each cut has been decided.
struct Changes {
  std::set<ChangeKind> kinds;
  std::map<std::string, double> factors;      // by tensor: the product of its constants,
  std::map<std::string, double> cut_factors;  // and of those among them that were cuts
  std::optional<GradientChange> open_cut;     // is no clipping, and is not seen to be a constant
  bool may_divide = false;

  bool has(ChangeKind kind) const { return kinds.contains(kind); }
  bool is_constant() const { return kinds.size() == kinds.count(ChangeKind::constant); }
  /// The factor that most of these tensors have.
  double common_factor(const std::vector<std::string>& tensors) const;
  /// Such as "multiplies the gradient by 0.5".
  std::string description() const;
};

/// Operators do not show where a number of Python came from. It is a constant if it is one over a
/// count of the step, or if it stays the same while the gradient's norm changes by more than its
/// rounding. Otherwise it is clipping if it lies between 0 and 1.
class ChangeReader {
 public:
  /// `whole_norm` is given if `gradient` has only a sample of the elements.
  Changes read(const std::vector<GradientChange>& changes, bool after_clipping,
               const TensorMap& gradient, const std::vector<double>& counts,
               std::optional<double> whole_norm = {});

 private:
  /// With the two norms that a script may have computed it from.
  struct Cut {
    double factor;
    double whole_norm;
    double own_norm;  // of the tensors that it multiplies
    double roundoff;

    bool repeats(const Cut& earlier) const;
  };

  std::map<std::string, std::vector<Cut>> cuts_;  // by first tensor, in the last step that had any
};

/// `raw` times the constants that it lacks.
TensorMap with_cut_factors(TensorMap raw, const Changes& changes);

/// A failure for the tensor whose constant is furthest from the others'.
Comparisons compare_factors(const Changes& changes, const TensorMap& gradient,
                            const std::vector<std::string>& tensors);

/// A failure if the gradient was clipped while it had its loss scale, by a threshold that had not.
std::optional<Comparison> find_clipping_before_unscaling(const StepRecord& record);

}  // namespace twinstep
