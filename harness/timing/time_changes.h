#pragma once

// Where the time went that head takes more, or less, than base.

#include <map>
#include <span>
#include <string>
#include <vector>

namespace twinstep {

using NamedSeconds = std::map<std::string, double>;

/// Seconds a step.
struct TimeChange {
  std::string name;
  double base = 0;
  double head = 0;

  double added() const { return head - base; }
};

/// The mean over the steps, so that the parts add up, and a rare stall counts.
NamedSeconds mean_of(std::span<const NamedSeconds> steps);
/// The median, for parts that are short beside a disturbance.
NamedSeconds median_of(std::span<const NamedSeconds> steps);

/// Every name of either, the largest change first.
std::vector<TimeChange> changes_of(const NamedSeconds& base, const NamedSeconds& head);

/// As that, but modules that differ only in a number, as in "layers.3.mlp", stand together as
/// "layers.*.mlp", unless one of them has most of their change.
std::vector<TimeChange> changes_of_modules(const NamedSeconds& base, const NamedSeconds& head);

}  // namespace twinstep
