#include "harness/timing/time_changes.h"

#include <algorithm>
#include <cmath>
#include <ranges>

namespace twinstep {
namespace {

constexpr double kMostOfAChange = 2.0 / 3;

void sort_by_size(std::vector<TimeChange>& changes) {
  std::ranges::stable_sort(changes, std::greater{},
                           [](const TimeChange& each) { return std::abs(each.added()); });
}

std::string without_numbers(const std::string& path) {
  std::string pattern;
  for (const auto& piece : std::views::split(path, '.')) {
    const std::string part(piece.begin(), piece.end());
    if (!pattern.empty()) pattern += '.';
    pattern += part.find_first_not_of("0123456789") == std::string::npos ? "*" : part;
  }
  return pattern;
}

}  // namespace

NamedSeconds mean_of(std::span<const NamedSeconds> steps) {
  NamedSeconds mean;
  for (const auto& [name, seconds] : std::views::join(steps))
    mean[name] += seconds / static_cast<double>(steps.size());
  return mean;
}

NamedSeconds median_of(std::span<const NamedSeconds> steps) {
  std::map<std::string, std::vector<double>> all;
  for (const auto& [name, seconds] : std::views::join(steps)) all[name].push_back(seconds);
  NamedSeconds median;
  for (auto& [name, values] : all) {
    values.resize(steps.size());
    std::ranges::sort(values);
    median[name] = values[values.size() / 2];
  }
  return median;
}

std::vector<TimeChange> changes_of(const NamedSeconds& base, const NamedSeconds& head) {
  std::map<std::string, TimeChange> by_name;
  for (const auto& [name, seconds] : base) by_name[name].base = seconds;
  for (const auto& [name, seconds] : head) by_name[name].head = seconds;
  std::vector<TimeChange> changes;
  changes.reserve(by_name.size());
  for (const auto& [name, each] : by_name) changes.push_back({name, each.base, each.head});
  sort_by_size(changes);
  return changes;
}

std::vector<TimeChange> changes_of_modules(const NamedSeconds& base, const NamedSeconds& head) {
  std::map<std::string, std::vector<TimeChange>> alike;
  for (const TimeChange& each : changes_of(base, head))
    alike[without_numbers(each.name)].push_back(each);
  std::vector<TimeChange> changes;
  for (const auto& [pattern, members] : alike) {
    TimeChange all{pattern};
    for (const TimeChange& each : members) {
      all.base += each.base;
      all.head += each.head;
    }
    const bool is_one = std::abs(members[0].added()) >= kMostOfAChange * std::abs(all.added());
    changes.push_back(is_one ? members[0] : all);
  }
  sort_by_size(changes);
  return changes;
}

}  // namespace twinstep
