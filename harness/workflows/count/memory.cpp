#include "harness/workflows/count/memory.h"

#include "harness/workflows/job.h"

namespace twinstep {

MemoryResult predict_memory(const MemoryRequest& request) {
  const Scenario scenario = load_scenario(request.scenario, request.overrides);
  const TrainingSpec& training = scenario.training;
  return {.name = scenario.name,
          .setup = describe_setup(training),
          .parameters = parameter_count(training.model),
          .zero = training.zero,
          .micro_batches = request.micro_batches,
          .plan = optimized::plan_memory(training)};
}

}  // namespace twinstep
