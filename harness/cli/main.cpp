#include "harness/cli/earlier_output.h"
#include "harness/cli/outputs.h"
#include "harness/cli/streams.h"
#include "harness/io/errors.h"
#include "harness/io/process/stop_signals.h"
#include "harness/io/process/supervisor.h"
#include "harness/ranks/child_ranks.h"
#include "harness/ranks/launched_ranks.h"
#include "harness/workflows/watch/watch_server.h"

namespace twinstep {
namespace {

// LibTorch takes some tenths of a second to initialise, in which a signal may come. This runs
// first.
[[gnu::section(".preinit_array"), gnu::used]] const auto kBeforeLibraries = &spoil_earlier_outputs;

/// Runs a command, and turns how it ended into messages, files and the exit code.
class Program {
 public:
  explicit Program(Invocation invocation) : invocation_(std::move(invocation)) {}

  int run() {
    CommandResult result = guarded([&] { return run_on_this_rank(); });
    std::fflush(stdout);  // a file may be /dev/stdout
    ExitCode ending = result.exit_code;
    const std::optional<int> own_code = result.own_code;
    ending = more_serious(ending, outputs_.write(std::move(result)));
    if (!flush_stdout()) ending = more_serious(ending, ExitCode::unfinished);
    const int code = own_code.value_or(static_cast<int>(ending));
    if (!launched_) return code;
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
    if (launched_ && !launched_->leads()) {
      if (invocation_.words.at(0) == "train") defer_stop_signals();
      return {static_cast<ExitCode>(launched_->follow())};
    }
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
  twinstep::guard_standard_streams();
  if (argc > 1 && std::string_view(argv[1]) == twinstep::ChildRanks::kChildCommand) {
    twinstep::serve_as_child({argv + 2, argv + argc});
  }
  if (argc > 1 && argv[1] == twinstep::kSupervisorCommand) {
    twinstep::supervise({argv + 2, argv + argc});
  }
  if (argc > 1 && std::string_view(argv[1]) == twinstep::kServeSteps) {
    twinstep::serve_steps({argv + 2, argv + argc});
    return 0;
  }
  if (argc > 1 && argv[1] == twinstep::kServeWatch) {
    twinstep::serve_watch();
    return 0;
  }
  twinstep::Invocation invocation = twinstep::parse_arguments(argc, argv);
  if (!invocation.command) {
    twinstep::Outputs().void_earlier(invocation, "the command line was refused");
    return static_cast<int>(twinstep::flush_stdout() ? invocation.exit_code
                                                     : twinstep::ExitCode::unfinished);
  }
  return twinstep::Program(std::move(invocation)).run();
} catch (const std::exception& error) {
  std::fprintf(stderr, "twinstep: %s\n", twinstep::message_of(error).c_str());
  return static_cast<int>(twinstep::ExitCode::unfinished);
}
