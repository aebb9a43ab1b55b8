#include "harness/workflows/gate/step_server.h"

#include "harness/io/stopwatch.h"

namespace twinstep {

StepServer::StepServer(const Path& scenario, const ScenarioRequest& request)
    : job_(scenario, request), cluster_(job_.scenario, nullptr) {
  start_over();
}

void StepServer::start_over() {
  cluster_.start(job_.scenario.training.zero);
  cluster_.warm_up();
  steps_ = 0;
}

Json StepServer::take_step() {
  const TrainingSpec& training = job_.scenario.training;
  if (steps_ == training.steps) start_over();
  steps_ += 1;
  cluster_.rest();  // so that every step finds the threads asleep
  const Stopwatch stopwatch;
  const Progress totals = cluster_.step().progress.value_or(Progress{});
  const double seconds = stopwatch.seconds();
  cluster_.rest();
  const Json work{{"parameters", parameter_count(training.model)},
                  {"tokens", totals.tokens},
                  {"targets", totals.targets}};
  return {{"seconds", seconds}, {"work", work}};
}

}  // namespace twinstep
