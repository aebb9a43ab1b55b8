#pragma once

#include "harness/cli/commands.h"

#include <functional>

namespace twinstep {

/// Takes the ranks that a launcher started, if one did and the command uses them.
using Command = std::function<CommandResult(Ranks* launched)>;

/// The files that flags ask for. Those before `report` are text made from the result. `report` is
/// drawn from the JSON, and `bench` writes `trace` itself.
enum class Output : uint8_t { json, junit, markdown, benchmark_json, report, trace };
constexpr auto names_of(Output) {
  return names("--json", "--junit", "--markdown", "--benchmark-json", "--report", "--trace");
}

/// What the command line asks for.
struct Invocation {
  Command command;  // empty after --help, --version or a usage error, all printed already
  ExitCode exit_code = ExitCode::ok;  // if there is no command
  bool uses_ranks = false;

  std::vector<std::string> words;  // after the program's name
  std::map<Output, Path> outputs;
  std::vector<Path> inputs;  // no output may overwrite these
  Path made_folder;          // the command will create it, so outputs may lie in it
};

Invocation parse_arguments(int argc, char** argv);

}  // namespace twinstep
