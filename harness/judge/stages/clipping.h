#pragma once

// What happens to a gradient between backward and the optimizer.

#include "harness/spec/step_record.h"

namespace twinstep {

enum class EditKind : uint8_t {
  clipping,  // to a round threshold: by value, by a norm, or by the weights' norm
  constant,  // each tensor times a round number, such as 2, 1/4 or 0
  other,
};

struct Edit {
  EditKind kind = EditKind::other;
  std::string description;                // such as "clips the gradient's norm to 0.5"
  std::map<std::string, double> factors;  // by changed tensor, if each is a multiple of what it was
};

/// Names what a trainer's own code did. A threshold is chosen by a person and so is round, while
/// the factor that it leads to depends on the data and is not.
Edit classify_edit(const TensorMap& before, const TensorMap& after, const TensorMap& weights);

/// Classifies the edits at one place of successive steps. Factors that stay the same while the
/// gradient changes are constants, whether or not they are round.
class EditHistory {
 public:
  Edit classify(const TensorMap& before, const TensorMap& after, const TensorMap& weights);

 private:
  std::map<std::string, double> factors_;
  std::map<std::string, double> norms_;  // before the edit
};

/// A norm that the trainer handed to its first clipping must be that of the clipped tensors, or of
/// all, and of order 2, 1 or infinity.
Comparisons compare_given_norms(const StepRecord& record);

/// The record's gradient after its clippings, in fp64, and how far off that may be, relatively.
struct Clipped {
  TensorMap gradient;
  double doubt = 0;
};
Clipped replay_clippings(const StepRecord& record);

/// The optimizer's input against that: the tensor that is furthest off.
Comparison compare_clipped(const TensorMap& applied, const Clipped& expected);

}  // namespace twinstep
