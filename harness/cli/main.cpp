#include "harness/cli/arguments.h"
#include "harness/contract/errors.h"
#include "harness/launch/child_ranks.h"
#include "harness/launch/launched_ranks.h"
#include "harness/result/result_json.h"
#include "harness/result/terminal.h"

#include <csignal>

namespace twinstep {
namespace {

namespace fs = std::filesystem;

/// Runs a command, and turns how it ended into messages, the --json file and the exit code.
class Program {
 public:
  explicit Program(Invocation invocation) : invocation_(std::move(invocation)) {}

  int run() {
    const CommandResult result = guarded([&] {
      json_ = invocation_.json;
      if (invocation_.uses_ranks) {
        launched_ =
            LaunchedRanks::from_environment([this](const std::string& loss) { give_up(loss); });
      }
      if (launched_ && !launched_->leads()) {
        json_.reset();
        return CommandResult{static_cast<ExitCode>(launched_->follow())};
      }
      // Not written to unless it is found fit.
      if (const auto path = std::exchange(json_, {})) json_ = fit_output("--json", *path);
      if (invocation_.trace) {
        const Path trace =
            fs::weakly_canonical(fs::absolute(fit_output("--trace", *invocation_.trace)));
        if (json_ && trace == fs::weakly_canonical(fs::absolute(*json_))) {
          throw InputError("--trace and --json both name {}; name two files", trace.string());
        }
      }
      // A signal leaves no time to write, and an older result must not pass for this one's.
      if (json_ && fs::is_regular_file(fs::symlink_status(*json_))) {
        write_json(error_json("the command was stopped, or is still running"));
      }
      return invocation_.command(launched_.get());
    });
    std::fflush(stdout);
    const int code = static_cast<int>(more_serious(result.exit_code, write_json(result.json)));
    if (!launched_) return code;
    if (launched_->leads()) launched_->dismiss(code);
    std::_Exit(code);  // tearing down a process group waits for peers that may be gone
  }

 private:
  // On the watchdog's thread, while the main one is stuck.
  [[noreturn]] void give_up(const std::string& loss) const {
    const CommandResult result = guarded([&]() -> CommandResult { throw RankFailure("{}", loss); });
    write_json(result.json);
    std::_Exit(static_cast<int>(result.exit_code));
  }

  ExitCode write_json(const Json& json) const {
    return guarded([&] {
             if (json_) write_atomically(*json_, {to_text(json, 1), "\n"});
             return CommandResult{};
           })
        .exit_code;
  }

  /// Whatever goes wrong becomes one message and an exit code.
  static CommandResult guarded(const std::function<CommandResult()>& body) {
    try {
      return body();
    } catch (const std::exception& error) {
      clear_progress();
      fmt::print(stderr, "twinstep: {}\n", message_of(error));
      const bool bad_input = dynamic_cast<const InputError*>(&error) != nullptr;
      return {bad_input ? ExitCode::bad_input : ExitCode::unfinished,
              error_json(message_of(error))};
    }
  }

  // Before the work, so that a long run's result is not lost to a slip, nor an input to the result.
  Path fit_output(const char* flag, const Path& path) const {
    std::error_code error;
    const Path folder = fs::absolute(path, error).parent_path();
    const Path& made = invocation_.made_folder;
    const bool will_exist =
        !made.empty() && fs::weakly_canonical(made / "") == fs::weakly_canonical(folder / "");
    if (path.empty() || fs::is_directory(path, error) ||
        (!will_exist && !fs::is_directory(folder, error))) {
      throw InputError("{} {}: name a file in a folder that exists", flag, path.string());
    }
    if (!fs::is_regular_file(path, error) || fs::file_size(path) == 0) return path;
    for (const Path& input : invocation_.inputs) {
      if (fs::equivalent(path, input, error)) {
        throw InputError("{} {}: that is an input of this command; name another file", flag,
                         path.string());
      }
    }
    return path;
  }

  Invocation invocation_;
  std::unique_ptr<LaunchedRanks> launched_;
  std::optional<Path> json_;  // where this process writes the result
};

}  // namespace
}  // namespace twinstep

int main(int argc, char** argv) try {
  std::signal(SIGXFSZ, SIG_IGN);  // a file size limit becomes a write error, as a full disk is
  if (argc > 1 && std::string_view(argv[1]) == twinstep::ChildRanks::kChildCommand) {
    return twinstep::serve_as_child({argv + 2, argv + argc});
  }
  twinstep::Invocation invocation = twinstep::parse_arguments(argc, argv);
  if (!invocation.command) return static_cast<int>(invocation.exit_code);
  return twinstep::Program(std::move(invocation)).run();
} catch (const std::exception& error) {
  std::fprintf(stderr, "twinstep: %s\n", twinstep::message_of(error).c_str());
  return static_cast<int>(twinstep::ExitCode::unfinished);
}
