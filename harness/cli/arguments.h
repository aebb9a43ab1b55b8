#pragma once

#include "harness/cli/commands.h"

#include <functional>

namespace twinstep {

/// Takes the ranks that a launcher started, if one did and the command uses them.
using Command = std::function<CommandResult(Ranks* launched)>;

/// What the command line asks for.
struct Invocation {
  Command command;  // empty after --help, --version or a usage error, all printed already
  ExitCode exit_code = ExitCode::ok;  // in those cases
  bool uses_ranks = false;

  std::optional<Path> json;
  std::optional<Path> trace;
  std::vector<Path> inputs;  // which neither of those may overwrite
  Path made_folder;          // that the command creates, so that they may lie in it
};

Invocation parse_arguments(int argc, char** argv);

}  // namespace twinstep
