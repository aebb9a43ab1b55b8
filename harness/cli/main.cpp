#include "harness/cli/outputs.h"
#include "harness/io/errors.h"
#include "harness/io/process/process_tree.h"
#include "harness/ranks/child_ranks.h"
#include "harness/ranks/launched_ranks.h"

#include <csignal>

namespace twinstep {
namespace {

/// Runs a command, and turns how it ended into messages, files and the exit code.
class Program {
 public:
  explicit Program(Invocation invocation) : invocation_(std::move(invocation)) {}

  int run() {
    CommandResult result = guarded([&] { return run_on_this_rank(); });
    std::fflush(stdout);
    const ExitCode of_command = result.exit_code;
    const int code = static_cast<int>(more_serious(of_command, outputs_.write(std::move(result))));
    if (!launched_) return code;
    std::fflush(stdout);
    if (launched_->leads()) launched_->dismiss(code);
    std::quick_exit(code);  // tearing down a process group waits for peers that may be gone
  }

 private:
  CommandResult run_on_this_rank() {
    try {
      const auto on_loss = [this](const std::string& loss) { give_up(loss); };
      if (invocation_.uses_ranks) launched_ = LaunchedRanks::from_environment(on_loss);
    } catch (const std::exception&) {
      outputs_.prepare(invocation_);  // without a leader, this rank writes the error
      throw;
    }
    if (launched_ && !launched_->leads()) return {static_cast<ExitCode>(launched_->follow())};
    outputs_.prepare(invocation_);
    return invocation_.command(launched_.get());
  }

  // On the watchdog's thread, while the main one is stuck.
  [[noreturn]] void give_up(const std::string& loss) const {
    outputs_.write(guarded([&]() -> CommandResult { throw RankFailure("{}", loss); }));
    std::_Exit(static_cast<int>(ExitCode::unfinished));
  }

  Invocation invocation_;
  std::unique_ptr<LaunchedRanks> launched_;
  Outputs outputs_;
};

}  // namespace
}  // namespace twinstep

int main(int argc, char** argv) try {
  std::signal(SIGXFSZ, SIG_IGN);  // a file size limit becomes a write error, as a full disk is
  if (argc > 1 && std::string_view(argv[1]) == twinstep::ChildRanks::kChildCommand) {
    twinstep::serve_as_child({argv + 2, argv + argc});
  }
  if (argc > 1 && argv[1] == twinstep::ProcessTree::kSupervisorCommand) {
    return twinstep::supervise({argv + 2, argv + argc});
  }
  if (argc > 1 && std::string_view(argv[1]) == twinstep::kServeSteps) {
    twinstep::serve_steps({argv + 2, argv + argc});
    return 0;
  }
  twinstep::Invocation invocation = twinstep::parse_arguments(argc, argv);
  if (!invocation.command) {
    twinstep::Outputs().void_earlier(invocation, "the command line was refused");
    return static_cast<int>(invocation.exit_code);
  }
  return twinstep::Program(std::move(invocation)).run();
} catch (const std::exception& error) {
  std::fprintf(stderr, "twinstep: %s\n", twinstep::message_of(error).c_str());
  return static_cast<int>(twinstep::ExitCode::unfinished);
}
