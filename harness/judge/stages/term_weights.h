#pragma once

// The law of any loss: each of its terms weighs the same, however the step is split over
// micro-batches and ranks (docs/how-it-works.md).

#include "harness/spec/step_record.h"

namespace twinstep {

struct Weighing {
  /// The multiple of the replayed gradient that the subject's should be.
  double share = 1;
  double total = 1;  // and that which it is, by its terms
  std::optional<Comparison> fault;
  bool is_in_truth = false;  // that fault is, so no comparison of gradients shows it
  Comparisons accepted;      // faults that are assumed
  std::vector<std::string> notices;
  std::vector<Warning> warnings;
};

/// The numbers that a loop may divide its gradient by after backward.
std::vector<double> counts_in(const StepRecord& record);

class TermWeights {
 public:
  explicit TermWeights(std::set<Cause> accepted) : accepted_(std::move(accepted)) {}

  /// `factor` is the constant on the gradient after backward. `summed` is the number of ranks if
  /// their gradients were added and not averaged, and else 1.
  Weighing judge(const StepRecord& record, double factor, double summed);

 private:
  /// Of the loss's first term, in the last step.
  struct Earlier {
    double total = 0;
    double weight = 0;
    double passes = 0;
  };

  std::set<Cause> accepted_;
  std::optional<Earlier> earlier_;
};

}  // namespace twinstep
