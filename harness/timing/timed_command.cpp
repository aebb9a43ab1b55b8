#include "harness/timing/timed_command.h"

#include "harness/io/errors.h"
#include "harness/io/process/line_process.h"
#include "harness/io/process/shell.h"
#include "harness/io/process/temporary_folder.h"
#include "harness/io/stopwatch.h"

namespace twinstep {
namespace {

constexpr int kNotExecutable = 126;  // as a shell exits
constexpr int kNotFound = 127;

// A shell that stays, so that whatever the command leaves running ends with the side.
class CommandSide final : public Side {
 public:
  CommandSide(std::string name, const std::string& command)
      : name_(std::move(name)),
        shell_(name_, fmt::format("while read -r _; do sh -c {} </dev/null >{} 2>&1; echo $?; done",
                                  shell_word(command), shell_word(log()))) {}

  std::optional<Turn> take_turn(double patience) override {
    const Stopwatch stopwatch;
    const std::optional<Json> status = shell_.exchange_within({}, patience);
    if (!status) return std::nullopt;
    if (*status == 0) return Turn{stopwatch.seconds()};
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

class StepSide final : public Side {
 public:
  explicit StepSide(const Entrant& trainer)
      : server_(trainer.name,
                fmt::format("exec {} {} {} {}", shell_word(trainer.program), kServeSteps,
                            shell_word(trainer.scenario), shell_words(trainer.overrides))) {}

  std::optional<Turn> take_turn(double patience) override {
    const std::optional<Json> answer = server_.exchange_within({}, patience);
    if (!answer) return std::nullopt;
    return Turn{answer->at("seconds").get<double>(), answer->at("work")};
  }

 private:
  LineProcess server_;
};

class TrainSide final : public Side {
 public:
  // With a peak given, `train` does not measure one.
  explicit TrainSide(const Entrant& trainer)
      : command_(trainer.name,
                 trainer.command("train", {"--out", folder_.path() / "run", "--json",
                                           folder_.path() / "result.json", "--peak-tflops", "1"})) {
  }

  std::optional<Turn> take_turn(double patience) override {
    std::filesystem::remove_all(folder_.path() / "run");
    if (!command_.take_turn(patience)) return std::nullopt;
    const Path file = folder_.path() / "result.json";
    const Json result = parse_json(read_text(file), file).at("scenarios").at(0);
    const Json& counts = result.at("counts");
    return Turn{counts.at("tokens").get<double>() /
                    result.at("speed").at("tokens_per_second").get<double>(),
                {{"tokens", counts.at("tokens")}, {"targets", counts.at("targets")}}};
  }

 private:
  TemporaryFolder folder_;
  CommandSide command_;
};

}  // namespace

std::unique_ptr<Side> command_side(const std::string& name, const std::string& command) {
  return std::make_unique<CommandSide>(name, command);
}

std::string Entrant::command(const std::string& verb, const std::vector<std::string>& more) const {
  std::vector<std::string> words{program, verb, scenario};
  for (const std::string& assignment : overrides) words.insert(words.end(), {"--set", assignment});
  words.insert(words.end(), more.begin(), more.end());
  return shell_words(words);
}

bool serves_steps(const Path& program) {
  return run_shell(shell_words({program, kServeSteps}) + " 2>&1").exit_code == 0;
}

std::unique_ptr<Side> step_side(const Entrant& trainer) {
  return std::make_unique<StepSide>(trainer);
}

std::unique_ptr<Side> train_side(const Entrant& trainer) {
  return std::make_unique<TrainSide>(trainer);
}

}  // namespace twinstep
