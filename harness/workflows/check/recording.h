#pragma once

#include "harness/io/observer.h"
#include "harness/io/process/temporary_folder.h"
#include "harness/spec/assurance.h"

namespace twinstep {

/// A training script to start unedited, and which of its updates to record.
struct RecordingRequest {
  std::vector<std::string> command;
  int64_t steps = 3;
  int64_t skip = 0;
  std::string weighting;  // empty: as the recorder finds it
  std::string loss;       // FILE.py:FUNCTION, like the next
  std::string reference;
};

/// Runs the command until the recorder has written those updates to `trace`, and ends it. Returns
/// why it could not, or nothing; the steps that it did record are whole. Throws InputError.
std::optional<std::string> record_command(const RecordingRequest& request, const Demands& demands,
                                          const Path& trace, const TemporaryFolder& scratch,
                                          Observer& observer);

}  // namespace twinstep
