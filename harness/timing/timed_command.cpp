#include "harness/timing/timed_command.h"

#include "harness/io/errors.h"
#include "harness/io/process/line_process.h"
#include "harness/io/process/shell.h"
#include "harness/io/process/temporary_folder.h"
#include "harness/io/stopwatch.h"

namespace twinstep {
namespace {

constexpr int kNotExecutable = 126;  // a shell's exit codes
constexpr int kNotFound = 127;

// Every run is started by one lasting shell. Whatever a run leaves behind is in that shell's
// process group, and is killed with this object.
class TimedShellCommand final : public TimedCommand {
 public:
  TimedShellCommand(std::string name, const std::string& command)
      : name_(std::move(name)),
        shell_(name_, fmt::format("while read -r _; do sh -c {} </dev/null >{} 2>&1; echo $?; done",
                                  shell_word(command), shell_word(log()))) {}

  std::optional<Measurement> measure(double patience) override {
    const Stopwatch stopwatch;
    const std::optional<Json> status = shell_.exchange_within({}, patience);
    if (!status) return std::nullopt;
    if (*status == 0) return Measurement{stopwatch.seconds()};
    const std::string tail = run_shell("tail -c 1000 " + shell_word(log())).output;
    const std::string message = fmt::format("{} exited with {}{}", name_, to_text(*status),
                                            tail.empty() ? "" : ", after writing:\n" + tail);
    if (*status == kNotExecutable || *status == kNotFound) throw InputError("{}", message);
    throw RunError("{}", message);
  }

 private:
  Path log() const { return folder_.path() / "output"; }

  std::string name_;
  TemporaryFolder folder_;
  LineProcess shell_;
};

class TimedStep final : public TimedCommand {
 public:
  explicit TimedStep(const ProgramOnScenario& trainer)
      : server_(trainer.name,
                fmt::format("exec {} {} {} {}", shell_word(trainer.program), kServeSteps,
                            shell_word(trainer.scenario), shell_words(trainer.overrides))) {}

  std::optional<Measurement> measure(double patience) override {
    const std::optional<Json> answer = server_.exchange_within({}, patience);
    if (!answer) return std::nullopt;
    return Measurement{answer->at("seconds").get<double>(), answer->at("work")};
  }

 private:
  LineProcess server_;
};

}  // namespace

std::unique_ptr<TimedCommand> timed_shell_command(const std::string& name,
                                                  const std::string& command) {
  return std::make_unique<TimedShellCommand>(name, command);
}

std::string ProgramOnScenario::command(const std::string& verb,
                                       const std::vector<std::string>& more) const {
  std::vector<std::string> words{program, verb, scenario};
  for (const std::string& assignment : overrides) words.insert(words.end(), {"--set", assignment});
  words.insert(words.end(), more.begin(), more.end());
  return shell_words(words);
}

bool serves_steps(const Path& program) {
  return run_shell(shell_words({program, kServeSteps}) + " 2>&1").exit_code == 0;
}

std::unique_ptr<TimedCommand> timed_step(const ProgramOnScenario& trainer) {
  return std::make_unique<TimedStep>(trainer);
}

}  // namespace twinstep
