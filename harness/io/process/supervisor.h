#pragma once

// The process between this program and a user's command. It outlives the program, to end all that
// the command started, and is the tracer of a protected one.

#include "harness/io/process/protection/view.h"

namespace twinstep {

/// The first argument of this program when it is a supervisor.
inline constexpr std::string_view kSupervisorCommand = "--supervise";

/// The supervisor's socket to the program. It sends one line, which is empty or says why it cannot
/// protect. It ends the command when the socket closes.
inline constexpr int kLifeline = 3;
/// The descriptors after that and up to this one stay open until the command has ended.
inline constexpr int kLastHold = 7;

/// What follows kSupervisorCommand, to run `env` with these arguments.
std::vector<std::string> supervisor_arguments(const ProtectionSpec* protection,
                                              const std::vector<std::string>& of_env);

/// Exits with the command's code, once all its descendants are gone.
[[noreturn]] void supervise(const std::vector<std::string>& arguments);

}  // namespace twinstep
