#pragma once

// The two things that `gate` times against each other.

#include "harness/io/files.h"
#include "harness/io/json.h"

#include <memory>

namespace twinstep {

/// One piece of timed work.
struct Measurement {
  double seconds = 0;
  Json work;  // what was done; two times are comparable only if this is equal
};

class TimedCommand {
 public:
  virtual ~TimedCommand() = default;
  /// Runs the work once. Nothing if it has not ended within `patience` seconds. Throws if it fails.
  virtual std::optional<Measurement> measure(double patience) = 0;
};

/// Measures a whole run of a shell command.
std::unique_ptr<TimedCommand> timed_shell_command(const std::string& name,
                                                  const std::string& command);

/// A scenario, and the twinstep program that is to train it.
struct ProgramOnScenario {
  std::string name;
  Path program;
  Path scenario;
  std::vector<std::string> overrides;

  /// The shell command `program verb scenario --set ... more`.
  std::string command(const std::string& verb, const std::vector<std::string>& more) const;
};

/// The first argument with which the program takes a step for each line on its stdin. Later
/// versions must keep it and its answers, since a gate times one version against another.
inline constexpr const char* kServeSteps = "--serve-steps";
bool serves_steps(const Path& program);

/// Measures one step of the optimized trainer.
std::unique_ptr<TimedCommand> timed_step(const ProgramOnScenario& trainer);

}  // namespace twinstep
