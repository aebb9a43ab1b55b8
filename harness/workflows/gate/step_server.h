#pragma once

#include "harness/ranks/cluster.h"
#include "harness/workflows/job.h"

namespace twinstep {

/// The other end of `timed_step`: takes single steps of a scenario for a gate to compare.
class StepServer {
 public:
  StepServer(const Path& scenario, const ScenarioRequest& request);

  /// Returns the step's `seconds` and `work`. After the scenario's last step it starts over.
  Json take_step();

 private:
  void start_over();

  Job job_;
  Cluster cluster_;
  int64_t steps_ = 0;
};

}  // namespace twinstep
