#pragma once

#include "harness/cli/arguments.h"

namespace twinstep {

/// The files that a command line asks for: --json, --junit and the like.
class Outputs {
 public:
  /// Before the work, so that a long run's result is not lost to a slip, nor an input to the
  /// result. Throws InputError.
  void prepare(const Invocation& invocation);

  /// Makes the files that an earlier command wrote say `reason`, so that none passes for this
  /// one's.
  void void_earlier(const Invocation& invocation, const std::string& reason);

  /// Writes those that were found fit. One that fails gets a message, and does not stop the rest.
  ExitCode write(CommandResult result) const;

 private:
  std::string contents(Output kind, const CommandResult& result) const;

  std::vector<std::string> words_;
  std::map<Output, Path> files_;
};

/// Whatever goes wrong becomes one message, an exit code and a result that says so.
CommandResult guarded(const std::function<CommandResult()>& body);

}  // namespace twinstep
