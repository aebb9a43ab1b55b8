#include "harness/workflows/job.h"
#include "harness/ranks/cluster.h"
#include "harness/io/stopwatch.h"

#include <fmt/format.h>

#include <iostream>

namespace twinstep {

void serve_steps(const std::vector<std::string>& arguments) {
  if (arguments.empty()) return;  // a gate only asks whether this program can
  const Job job(arguments[0], {.overrides = {arguments.begin() + 1, arguments.end()}});
  const TrainingSpec& training = job.scenario.training;
  Cluster cluster(job.scenario, nullptr);
  const auto start_over = [&] {
    cluster.start(training.zero);
    cluster.warm_up();
  };
  start_over();
  int64_t steps = 0;
  for (std::string request; std::getline(std::cin, request); ++steps) {
    if (steps > 0 && steps % training.steps == 0) start_over();
    cluster.rest();  // so that every step finds the threads asleep
    const Stopwatch stopwatch;
    const Progress totals = cluster.step().progress.value_or(Progress{});
    const double seconds = stopwatch.seconds();
    cluster.rest();
    const Json work{{"parameters", parameter_count(training.model)},
                    {"tokens", totals.tokens},
                    {"targets", totals.targets}};
    fmt::print("{}\n", to_text({{"seconds", seconds}, {"work", work}}));
    std::fflush(stdout);
  }
}

}  // namespace twinstep
