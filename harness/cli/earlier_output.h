#pragma once

// What an earlier command left in --json and the like must not pass for this command's result.
// These use the C library alone, since they run before any other is initialised.

namespace twinstep {

/// Whether this program wrote the file: its first bytes hold a line of output_marks.txt.
bool is_earlier_output(const char* path);

/// Overwrites those that the command line names with an error. The launchers do the same
/// sooner, with the script spoil-earlier-outputs.
void spoil_earlier_outputs(int argc, char** argv, char** environment);

}  // namespace twinstep
