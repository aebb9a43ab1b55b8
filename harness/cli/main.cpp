#include "harness/cli/commands.h"
#include "harness/contract/errors.h"
#include "harness/launch/child_ranks.h"
#include "harness/launch/launched_ranks.h"
#include "harness/result/provenance.h"
#include "harness/result/result_json.h"
#include "harness/result/terminal.h"

#include <CLI/CLI.hpp>
#include <csignal>

namespace twinstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kExitCodes =
    "Exit codes: 0 all holds; 1 a numerical disagreement; 2 bad input or usage;\n"
    "3 right but too slow; 4 the run could not finish.";

CLI::Validator count() { return CLI::Range(int64_t{1}, int64_t{INT32_MAX}).description(""); }

// CLI::Range lets NaN through.
CLI::Validator number_from(double lowest) {
  return {[lowest](const std::string& text) {
            const double number = std::strtod(text.c_str(), nullptr);
            return std::isfinite(number) && number >= lowest
                       ? std::string()
                       : fmt::format("{} must be a finite number of at least {}", text, lowest);
          },
          ""};
}

/// The command line, parsed into each command's options.
class Program {
 public:
  Program() {
    app_.name("twinstep");
    app_.require_subcommand(0, 1);
    app_.set_version_flag("--version",
                          fmt::format("twinstep {} ({})", TWINSTEP_VERSION, built_commit()));
    app_.footer(kExitCodes);
    add_run();
    add_check();
    add_train();
    add_pack();
    add_flops();
    add_memory();
  }

  int main(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : static_cast<int>(ExitCode::bad_input);
    }
    if (!command_) {
      fmt::print(stderr, "{}", app_.help());
      return static_cast<int>(ExitCode::bad_input);
    }

    const CommandResult result = guarded([&] {
      if (uses_ranks_) {
        launched_ =
            LaunchedRanks::from_environment([this](const std::string& loss) { give_up(loss); });
      }
      if (launched_ && !launched_->leads()) {
        json_.reset();
        return CommandResult{static_cast<ExitCode>(launched_->follow())};
      }
      run_.launched = train_.launched = launched_.get();
      check_json_path();
      return command_();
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
  void check_json_path() {
    if (!json_) return;
    const Path path = *json_;
    json_.reset();  // until it is found fit
    std::error_code error;
    const Path folder = fs::absolute(path, error).parent_path();
    const bool made_by_train = !train_.out.empty() && fs::weakly_canonical(train_.out / "") ==
                                                          fs::weakly_canonical(folder / "");
    if (path.empty() || fs::is_directory(path, error) ||
        (!made_by_train && !fs::is_directory(folder, error))) {
      throw InputError("--json {}: name a file in a folder that exists", path.string());
    }
    if (fs::is_regular_file(path, error) && fs::file_size(path) > 0 && !fs::is_symlink(path)) {
      std::vector<Path> inputs = run_.paths;
      inputs.insert(inputs.end(),
                    {train_.scenario, memory_.scenario, flops_.config, trace_ / "trace.json",
                     pack_.path.value_or(""), flops_.data.path.value_or("")});
      for (const Path& input : inputs) {
        if (fs::equivalent(path, input, error)) {
          throw InputError("--json {}: that is an input of this command; name another file",
                           path.string());
        }
      }
    }
    json_ = path;
  }

  CLI::App& add_command(const char* name, const char* job, const char* example,
                        std::function<CommandResult()> command, bool uses_ranks = false) {
    CLI::App& subcommand = *app_.add_subcommand(name, job);
    subcommand.footer(fmt::format("Example: twinstep {}", example));
    subcommand.add_option("--json", json_, "Write the result to this file")->type_name("FILE");
    subcommand.callback([this, command = std::move(command), uses_ranks] {
      command_ = command;
      uses_ranks_ = uses_ranks;
    });
    return subcommand;
  }

  static void add_overrides(CLI::App& command, ScenarioOptions& options) {
    // By callback, since CLI11 would take a value such as [0.9,0.95] for a list of its own.
    command
        .add_option_function<std::string>(
            "--set", [&options](const std::string& each) { options.overrides.push_back(each); },
            "Change a scenario key; repeatable. A TOML value, or a bare string")
        ->type_name("KEY=VALUE")
        ->trigger_on_parse();
  }

  static void add_record_options(CLI::App& command, DataSpec& data) {
    const auto choices = names_of(Overlong{});
    command
        .add_option_function<std::string>(
            "--overlong",
            [&data, choices](const std::string& name) {
              data.overlong =
                  static_cast<Overlong>(std::ranges::find(choices, name) - choices.begin());
            },
            "What becomes of longer records (default: split)")
        ->check(CLI::IsMember(std::vector<std::string>(choices.begin(), choices.end())));
    command.add_option("--prompt-field", data.prompt_field)->capture_default_str();
    command.add_option("--completion-field", data.completion_field)->capture_default_str();
  }

  void add_run() {
    CLI::App& run = add_command(
        "run", "Run the optimized trainer beside the reference; judge agreement and speed",
        "run scenarios/quick/llama-packed.toml --set zero.ranks=3",
        [this] { return run_command(run_); },
        /*uses_ranks=*/true);
    run.add_option("scenarios", run_.paths, "Scenario files or folders (default: the quick set)")
        ->type_name("PATH");
    add_overrides(run, run_);
    run.add_option("--min-time", run_.min_time, "Time each scenario for at least this long")
        ->type_name("SECONDS")
        ->check(number_from(0))
        ->capture_default_str();
  }

  void add_check() {
    add_command("check", "Judge steps recorded from any trainer",
                "check my-trace --json result.json", [this] { return check_command(trace_); })
        .add_option("trace", trace_, "A folder with trace.json")
        ->required();
  }

  void add_train() {
    CLI::App& train = add_command(
        "train", "Train with the optimized trainer alone; resumes from the folder's checkpoint",
        "train scenarios/quick/llama-packed.toml --out my-run --set steps=200",
        [this] { return train_command(train_); }, /*uses_ranks=*/true);
    train.add_option("scenario", train_.scenario)->required();
    train.add_option("--out", train_.out, "For checkpoints, the log and the model")
        ->type_name("DIR")
        ->required();
    add_overrides(train, train_);
    train
        .add_option("--peak-tflops", train_.peak_tflops,
                    "One rank's peak, for utilisation (default: a measured matrix product)")
        ->check(number_from(1e-9));
  }

  void add_pack() {
    CLI::App& pack =
        add_command("pack", "Pack a data file, or a CSV of length,count, into rows",
                    "pack train.jsonl --max-length 2048", [this] { return pack_command(pack_); });
    pack.add_option("file", pack_.path)->required();
    pack.add_option("--max-length", pack_.max_length, "Tokens in a row")
        ->required()
        ->check(count());
    add_record_options(pack, pack_);
  }

  void add_flops() {
    CLI::App& flops =
        add_command("flops", "Count a model's parameters, and a step's FLOPs in each convention",
                    "flops config.json --length 1024 --batch 8 --step-time 0.05 --peak-tflops 312",
                    [this] { return flops_command(flops_); });
    flops.add_option("config", flops_.config, "A Hugging Face config.json, or its folder")
        ->required();
    flops
        .add_option("--length", flops_.length,
                    "Tokens in a document; with --data, the most (default: the model's positions)")
        ->check(count());
    flops
        .add_option("--batch", flops_.batch, "Documents in the step (default: 1; with --data, all)")
        ->check(count());
    flops.add_option("--data", flops_.data.path, "Count the first documents of this JSONL file")
        ->type_name("FILE");
    add_record_options(flops, flops_.data);
    CLI::Option* step_time = flops.add_option("--step-time", flops_.step_time, "For FLOP/s")
                                 ->type_name("SECONDS")
                                 ->check(number_from(1e-9));
    flops.add_option("--peak-tflops", flops_.peak_tflops, "One device's peak, for utilisation")
        ->needs(step_time)
        ->check(number_from(1e-9));
    flops.add_option("--devices", flops_.devices, "That share the step")
        ->check(count())
        ->capture_default_str();
  }

  void add_memory() {
    CLI::App& memory = add_command(
        "memory", "Predict what each rank holds and moves, without running",
        "memory scenarios/quick/llama-packed.toml --set zero.ranks=64 --set zero.stage=3",
        [this] { return memory_command(memory_); });
    memory.add_option("scenario", memory_.scenario)->required();
    add_overrides(memory, memory_);
    memory
        .add_option("--micro-batches", memory_.micro_batches,
                    "Per rank and step, for the JSON's transfers")
        ->check(count())
        ->capture_default_str();
  }

  CLI::App app_{
      "Twinstep: does the fast trainer compute the same thing, and how much faster is it?"};
  std::function<CommandResult()> command_;
  bool uses_ranks_ = false;
  std::unique_ptr<LaunchedRanks> launched_;
  std::optional<Path> json_;
  RunOptions run_;
  Path trace_;
  TrainOptions train_;
  DataSpec pack_;
  FlopsOptions flops_;
  MemoryOptions memory_;
};

}  // namespace
}  // namespace twinstep

int main(int argc, char** argv) try {
  std::signal(SIGXFSZ, SIG_IGN);  // a file size limit becomes a write error, as a full disk is
  if (argc > 1 && std::string_view(argv[1]) == twinstep::ChildRanks::kChildCommand) {
    return twinstep::serve_as_child({argv + 2, argv + argc});
  }
  return twinstep::Program().main(argc, argv);
} catch (const std::exception& error) {
  std::fprintf(stderr, "twinstep: %s\n", twinstep::message_of(error).c_str());
  return static_cast<int>(twinstep::ExitCode::unfinished);
}
