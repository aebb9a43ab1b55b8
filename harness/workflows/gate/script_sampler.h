#pragma once

#include "harness/workflows/gate/paced_script.h"
#include "harness/workflows/gate/paired_sampling.h"

namespace twinstep {

/// What is known of one of the two scripts.
struct TimedScript {
  std::string command;
  std::vector<int64_t> data_ranks;
  std::vector<ScriptStep> steps;  // all that were timed
};

/// Samples of base's and head's steps, for `PairedTiming::take_turns`. Each starts both anew.
std::function<std::vector<PairedSample>(double)> script_sampler(std::array<TimedScript, 2>& scripts,
                                                                const RecordingRequest& request,
                                                                std::vector<std::string>& notices);

/// Runs both once more with every module timed, which would have disturbed the gate's own samples.
/// Returns the modules that changed most.
std::vector<TimeChange> profile_modules(std::array<TimedScript, 2> scripts,
                                        const RecordingRequest& request,
                                        std::vector<std::string>& notices);

}  // namespace twinstep
