#pragma once

#include "harness/ranks/cluster.h"
#include "harness/workflows/job.h"

namespace twinstep {

/// The other end of `timed_step`: takes single steps of a scenario for a gate to compare.
class StepServer {
 public:
  StepServer(const Path& scenario, const ScenarioRequest& request);

  /// Takes one, and returns its `seconds` and its `work`. After the last it starts over.
  Json take_step();

 private:
  void start_over();

  Job job_;
  Cluster cluster_;
  int64_t steps_ = 0;
};

}  // namespace twinstep
