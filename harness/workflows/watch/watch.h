#pragma once

#include "harness/io/files.h"
#include "harness/io/json.h"
#include "harness/spec/assurance.h"
#include "harness/workflows/check/recording.h"

namespace twinstep {

struct WatchRequest {
  std::vector<std::string> command;
  Path out;
  int64_t every = 0;  // steps from one judged step to the next; 0: as often as costs little
  bool stop = false;  // at the first incident
  Path case_folder;
  Effort effort = Effort::quick;
  Demands demands;
};

struct WatchOutcome {
  int exit_code = 0;  // the command's; or else 1, if there was an incident
  Json result;
};

/// Runs the command to its end. It starts a judge of its own, and does not depend on this process.
WatchOutcome watch_run(const WatchRequest& request, Observer& observer);

}  // namespace twinstep
