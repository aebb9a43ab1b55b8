#pragma once

#include "harness/spec/assurance.h"

#include <set>

namespace twinstep {

/// Keeps account of what the steps' comparisons could have caught.
class Coverage {
 public:
  /// A step could not decide this stage. `reason` says why, and what would.
  void leave_undecided(Stage stage, const std::string& reason);
  void leave_undecided(Stage stage, const std::string& tensor, double size);
  /// A relative error of up to this could hide in some part.
  void coarsen(Stage stage, double resolution);
  /// The least independent of each part's oracles is kept.
  void use(const Oracles& oracles);
  void add_step(const Comparisons& comparisons);

  /// All but the warnings.
  Assurance assurance() const;

 private:
  void add_resolution(Stage stage, const Comparisons& comparisons);
  std::string why_not_checked(Stage stage) const;

  std::set<Stage> compared_;
  std::set<Stage> decided_;  // by a comparison that could have failed
  std::set<Stage> nonzero_;  // whose true value was not zero throughout
  std::map<Stage, std::string> undecided_stages_;
  std::set<std::string> undecided_tensors_;
  std::map<Stage, double> unjudged_squares_;  // of this step's tensors that were left out
  std::map<Stage, double> resolution_;
  std::optional<double> factor_resolution_;
  std::set<std::string> modules_;
  Oracles oracles_;
};

}  // namespace twinstep
