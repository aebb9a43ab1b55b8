#pragma once

#include "harness/spec/step_record.h"

#include <set>

namespace twinstep {

/// Whether one step's comparisons show its gradient right: all pass, and finely enough for a pass.
bool vouch_for_gradient(const Comparisons& comparisons);

/// Keeps account of what the steps' comparisons could have caught.
class Coverage {
 public:
  /// A step could not decide this stage. `reason` says why, and what would.
  void leave_undecided(Stage stage, const std::string& reason);
  /// No oracle covers this tensor's gradient in this step.
  void leave_out(const std::string& tensor, double size);
  /// A relative error of up to this could hide in a hand-written backward.
  void coarsen(const std::string& quantity, double resolution);
  /// A step was sampled, and had those `elements` of its tensors.
  void see_sample(const Sample& sample, const TensorMap& elements);
  /// One result of such a step, for which no comparison of the whole model vouches.
  void see_link(const Comparison& comparison);
  /// The least independent of each part's oracles is kept.
  void use(const Oracles& oracles);
  /// Notes the weights' format, and the tensors with a gradient that no optimizer stepped.
  void see_update(const StepRecord& record);
  void add_step(const Comparisons& comparisons);

  /// All but the warnings.
  Assurance assurance() const;

 private:
  /// Of the gradient or of the update.
  struct Shares {
    std::optional<double> resolution;  // the coarsest of the steps that vouch for it
    double squares = 0;                // over all steps,
    double undecided_squares = 0;      // and of what was undecided in them
    // The worst of the other steps that decided some tensor.
    double worst_resolution = 0;
    double worst_undecided = 0;
  };

  void add_shares(Stage stage, const Comparisons& comparisons);
  std::string why_too_coarse(Stage stage) const;
  std::string why_inconclusive(Stage stage) const;
  std::string why_not_checked(Stage stage) const;

  std::set<Stage> compared_;
  std::set<Stage> decided_;  // by a comparison that could have failed
  std::set<Stage> failed_;
  std::set<Stage> without_truth_;
  std::map<Stage, std::string> undecided_stages_;
  std::set<std::string> undecided_tensors_;
  std::set<std::string> left_out_;
  double left_out_squares_ = 0;    // in this step
  bool has_wide_weights_ = false;  // as far as is known
  std::set<std::string> stepped_;
  std::map<std::string, double> never_stepped_;  // with each one's largest share of the gradient
  std::map<Stage, Shares> shares_;
  std::pair<double, std::string> coarsest_backward_;  // its resolution and its quantity
  std::optional<double> factor_resolution_;
  std::optional<Sampled> sampled_;
  int64_t links_ = 0;
  int64_t undecided_links_ = 0;
  std::set<std::string> modules_;
  Oracles oracles_;
};

}  // namespace twinstep
