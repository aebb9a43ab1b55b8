#pragma once

#include "harness/cli/arguments.h"

namespace twinstep {

/// The files that a command line asks for: --json, --junit and the like.
class Outputs {
 public:
  /// Checks the paths before the work, so that a typo cannot lose a long run's result or overwrite
  /// an input. Throws InputError.
  void prepare(const Invocation& invocation);

  /// Replaces what an earlier command wrote to these files by an error with `reason`, so that an
  /// old pass is not taken for this command's.
  void void_earlier(const Invocation& invocation, const std::string& reason);

  /// Writes the files that `prepare` accepted. One that fails gets a message; the rest go on.
  ExitCode write(CommandResult result) const;

 private:
  std::string contents(Output kind, const CommandResult& result) const;

  std::vector<std::string> words_;
  std::map<Output, Path> files_;
};

/// Whatever goes wrong becomes one message, an exit code and a result that says so.
CommandResult guarded(const std::function<CommandResult()>& body);

}  // namespace twinstep
