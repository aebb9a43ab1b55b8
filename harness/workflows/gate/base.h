#pragma once

#include "harness/timing/timed_command.h"

namespace twinstep {

/// The commit that a revision of this program's repository names. Throws InputError.
std::string commit_of(const std::string& revision);

/// That commit's program, built in the cache by ci/setup/revision. Throws RunError.
Path build_commit(const std::string& commit);

/// What a twinstep program answers to --version. Throws InputError if it is none.
std::string version_of(const Path& program);

/// That program's own result of `run` on the scenario: the whole document, whatever the verdict.
/// If it writes none within `patience` seconds, a document with the verdict "error" stands in.
Json run_result_of(const ProgramOnScenario& trainer, double patience);

}  // namespace twinstep
