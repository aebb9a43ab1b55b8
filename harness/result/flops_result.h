#pragma once

#include "harness/io/json.h"
#include "harness/spec/step_record.h"

namespace twinstep {

struct StepCost {
  int64_t documents = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  Flops flops;
  // Of the tokens and of `needed`: what repeats another document's beginning.
  int64_t shared_tokens = 0;
  FlopCount shared_flops;
};

/// A step's FLOPs in one convention.
struct ConventionCount {
  std::string name;
  FlopCount flops;
  std::optional<double> flops_per_second;  // of one device, if the step's time is known
  std::optional<double> utilisation;       // if the device's peak is known too
};

struct FlopsResult {
  std::string architecture;             // transformers' class
  bool trainable = false;               // both trainers implement this config,
  std::optional<int64_t> length_limit;  // on documents up to this length
  int64_t parameters = 0;
  int64_t active_parameters = 0;
  StepCost step;
  std::vector<ConventionCount> conventions;
  std::vector<std::string> notices;
};

/// The "twinstep-flops/1" document.
Json flops_json(const FlopsResult& result);
std::string format_flops(const FlopsResult& result);

}  // namespace twinstep
