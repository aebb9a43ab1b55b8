#pragma once

#include "harness/io/observer.h"
#include "harness/workflows/job.h"

namespace twinstep {

struct RunRequest : ScenarioRequest {
  std::vector<Path> paths;  // files or folders; empty: the built-in set
  std::string builtin_set = "quick";
  Demands demands;
  double min_time = 1.5;  // seconds to go on timing each scenario
};

/// The scenarios that a request names, read and checked.
class RunSet {
 public:
  explicit RunSet(RunRequest request);

  const Path& file(size_t index) const { return files_[index].path; }
  /// Judges each scenario, and times those that pass and are to be timed.
  std::vector<ScenarioResult> run(Observer& observer) const;

 private:
  struct File {
    Path path;
    bool named;  // asked for by name, not found in a folder
  };

  RunRequest request_;
  std::vector<File> files_;
  std::vector<Job> jobs_;
};

inline std::vector<ScenarioResult> run_scenarios(const RunRequest& request, Observer& observer) {
  return RunSet(request).run(observer);
}

}  // namespace twinstep
