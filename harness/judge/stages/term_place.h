#pragma once

#include "harness/spec/step_record.h"

#include <functional>

namespace twinstep {

using Count = std::function<double(const LossTerm&)>;

/// One of a term's `other_counts`, or else its own.
Count named_count(const std::string& name);
double examples_of(const LossTerm& term);

/// One term of the loss, in all the micro-batches of a step.
class TermPlace {
 public:
  /// `multiple` takes a weight in one rank's gradient to that in the step's.
  TermPlace(std::vector<LossTerm> terms, double multiple);

  const std::vector<LossTerm>& terms() const { return terms_; }
  const std::string& name() const { return name_; }
  Reduction reduction() const { return reduction_; }
  /// On the rank that had the most.
  double passes() const { return passes_; }
  double doubt() const { return doubt_; }
  bool near(double a, double b) const { return std::abs(a - b) <= doubt_ * std::abs(b); }

  double sum(const Count& of) const;
  /// 1 for a mean over what `count` counts.
  double total(const Count& count = &LossTerm::count) const;
  std::pair<double, double> range(const Count& of) const;
  bool is_even(const Count& of) const { return near(range(of).first, range(of).second); }
  /// Whether the micro-batches' shares are proportional to `count`.
  bool shares_follow(const Count& count) const;

  /// What the term may be a mean over. A sum can be divided by anything that it counts.
  std::vector<Count> counts() const;
  bool totals(double wanted) const;
  /// A sum that nothing divides is meant as a sum.
  bool is_average() const;

  int64_t divisions_by(double number) const;
  bool has_factor(double number) const;
  /// Whether an operator gives the first micro-batch 1/N, or its share of some count.
  bool is_seen_to_be_divided() const;

  Comparison fault(Cause cause, double found, double expected, std::string hint) const;

 private:
  /// Whether some factor adds up to 1, or to a divisor, over a rank's micro-batches or over all.
  bool has_shares() const;

  std::vector<LossTerm> terms_;
  std::string name_;
  Reduction reduction_ = Reduction::other;
  double passes_ = 0;
  double doubt_ = 0;  // relative, of a weight
};

/// Those that weigh anything.
std::vector<TermPlace> places_of(const StepRecord& record, double multiple);

}  // namespace twinstep
