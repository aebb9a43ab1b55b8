#pragma once

#include "harness/io/json.h"
#include "harness/spec/flop_count.h"

namespace twinstep {

struct StepCost {
  int64_t documents = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  Flops flops;
};

/// A step's FLOPs in one convention.
struct ConventionCount {
  std::string name;
  FlopCount flops;
  std::optional<double> flops_per_second;  // of one device, if the step's time is known
  std::optional<double> utilisation;       // if the device's peak is known too
};

struct FlopsResult {
  int64_t parameters = 0;
  StepCost step;
  std::vector<ConventionCount> conventions;
  std::vector<std::string> notices;
};

/// The "twinstep-flops/1" document.
Json flops_json(const FlopsResult& result);
std::string format_flops(const FlopsResult& result);

}  // namespace twinstep
