#pragma once

#include "harness/result/result.h"

namespace twinstep {

/// What the scenarios of one precision came to.
struct SweepTally {
  void add(const ScenarioResult& result);

  int64_t scenarios = 0;
  int64_t failed = 0;
  // The rest counts only the scenarios that passed.
  int64_t with_not_checked = 0;
  int64_t comparisons = 0;
  int64_t undecided = 0;
  double worst = 0;  // error over allowance
};

struct SweepResult {
  int64_t seed = 0;
  std::string fault;                      // whose trigger was searched for, if any
  std::vector<ScenarioResult> scenarios;  // a failure is given as its shrunk scenario
  std::map<std::string, SweepTally> by_precision;
};

/// The field `sweep` of the result's document.
Json sweep_json(const SweepResult& sweep);
std::string format_sweep(const SweepResult& sweep);

}  // namespace twinstep
