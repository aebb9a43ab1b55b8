#pragma once

#include <deque>

namespace twinstep {

/// The recent course of a number that is read at each step, and how far it usually strays.
class Series {
 public:
  /// It must be finite. `spread` says how many times noisier than usual it was bound to be.
  void add(double value, double spread = 1);

  /// The median of the last values.
  double level() const { return level_; }
  /// The largest level so far, without its sign.
  double highest_level() const { return highest_level_; }
  /// The largest of the last values.
  double peak() const;
  /// How far above the level a value has jumped. Infinite while too little is known.
  double margin() const;
  /// How many of the last values, in a row, lie higher than the earlier noise ever went.
  int steps_of_rise() const;

 private:
  std::deque<double> values_;
  std::deque<double> deviations_;  // of each value from the level before it, over its spread
  double level_ = 0;
  double highest_level_ = 0;
  bool is_signed_ = false;
};

}  // namespace twinstep
