#include "harness/judge/modules/shared_work.h"

#include "harness/judge/modules/module_check.h"
#include "harness/judge/noise/allowance.h"

#include <algorithm>

namespace twinstep {
namespace {

double free_allowance(const ModuleMeasure& measure) {
  return kNoiseMultiple * measure.free_noise + measure.roundoff * measure.free_size;
}

// It is off from its own inputs, and also from the plain model's.
bool departs(const ModuleMeasure& measure) { return measure.free_error > free_allowance(measure); }

// It is off from its own inputs, and yet gives the plain model's result, by a comparison that would
// have shown so large an error.
bool returns(const ModuleMeasure& measure) {
  const double allowed = free_allowance(measure);
  return measure.free_size > 0 && measure.free_error <= allowed && measure.error > 2 * allowed;
}

bool is_within(const std::string& module, const std::string& outer) {
  return outer.empty() || module == outer || module.starts_with(outer + ".");
}

// The innermost module that holds both.
std::string module_around(std::string first, const std::string& second) {
  while (!is_within(second, first)) {
    const size_t dot = first.rfind('.');
    first.resize(dot == std::string::npos ? 0 : dot);
  }
  return first;
}

}  // namespace

std::set<std::string> remove_shared_work(std::vector<ModuleMeasure>& measures) {
  std::set<std::string> sharing;
  for (const ModuleMeasure& last : measures) {
    if (!returns(last)) continue;
    std::optional<std::string> innermost;
    for (const ModuleMeasure& first : measures) {
      if (first.direction != last.direction || !departs(first)) continue;
      const std::string around = module_around(last.module.value_or(""), first.module.value_or(""));
      if (!innermost || around.size() > innermost->size()) innermost = around;
    }
    if (innermost) sharing.insert(*innermost);
  }
  std::erase_if(measures, [&](const ModuleMeasure& each) {
    const auto holds_it = [&](const std::string& outer) {
      return is_within(each.module.value_or(""), outer);
    };
    return each.method == Method::plain_code && std::ranges::any_of(sharing, holds_it) &&
           !compare_module(each).passes();
  });
  return sharing;
}

}  // namespace twinstep
