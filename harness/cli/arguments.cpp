#include "harness/cli/arguments.h"

#include "harness/cli/option_kinds.h"
#include "harness/cli/script_options.h"
#include "harness/cli/streams.h"
#include "harness/io/version.h"
#include "harness/result/provenance.h"

namespace twinstep {
namespace {

constexpr const char* kExitCodes =
    "Exit codes: 0 all holds; 1 a numerical disagreement; 2 bad input or usage;\n"
    "3 right but too slow; 4 the run could not finish; 5 a required stage is undecided.";

/// Holds the requests that the options are parsed into.
class Parser {
 public:
  Parser() {
    app_.name("twinstep");
#if CLI11_VERSION_MAJOR > 2 || CLI11_VERSION_MINOR >= 5
    app_.get_formatter()->footer_paragraph_width(200);  // a wrapped example cannot be pasted
#endif
    app_.require_subcommand(0, 1);
    app_.set_version_flag("--version", fmt::format("twinstep {} ({})", version(), built_commit()));
    app_.footer(fmt::format("Example: twinstep run\n\n{}", kExitCodes));
    add_run();
    add_check();
    add_watch();
    add_repro();
    add_sweep();
    add_train();
    add_bench();
    add_gate();
    add_report();
    add_pack();
    add_flops();
    add_memory();
  }

  Invocation parse(int argc, char** argv) {
    invocation_.words = {argv + 1, argv + argc};
    try {
      app_.parse(take_command(argc), argv);
    } catch (const CLI::ParseError& error) {
      if (app_.exit(error) == 0) return {};
      return {.exit_code = ExitCode::bad_input,
              .words = invocation_.words,
              .outputs = invocation_.outputs};
    }
    if (!invocation_.command) {
      print_error("{}", app_.help());
      return {.exit_code = ExitCode::bad_input};
    }
    if (bench_.trace) invocation_.outputs[Output::trace] = *bench_.trace;
    for (const Path& folder : {train_.out, check_.out, watch_.out}) {
      if (!folder.empty()) invocation_.made_folder = folder;
    }
    invocation_.inputs = run_.paths.empty() ? gate_.paths : run_.paths;
    for (const auto& command :
         {check_.recording.command, watch_.command, bench_.script.recording.command}) {
      std::ranges::copy_if(command, std::back_inserter(invocation_.inputs),
                           [](const std::string& word) { return word.ends_with(".py"); });
    }
    invocation_.inputs.insert(invocation_.inputs.end(), repro_.names.begin(), repro_.names.end());
    invocation_.inputs.insert(
        invocation_.inputs.end(),
        {train_.scenario, bench_.scenario, memory_.scenario, flops_.config, check_.trace,
         pack_.data.path.value_or(""), flops_.data.path.value_or("")});
    return invocation_;
  }

 private:
  // What follows `--` is the user's command, which CLI11 must not read. Returns the count
  // of the words before it. A trace or a scenario may follow it too, and is no command.
  int take_command(int argc) {
    const std::vector<std::string>& words = invocation_.words;
    const auto dashes = std::ranges::find(words, "--");
    const std::map<std::string, std::vector<std::string>*> takers{
        {"check", &check_.recording.command},
        {"watch", &watch_.command},
        {"bench", &bench_.script.recording.command}};
    if (dashes == words.end() || !takers.contains(words[0])) return argc;
    const std::vector<std::string> command(dashes + 1, words.end());
    std::error_code error;
    if (command.size() == 1 &&
        (std::filesystem::is_directory(command[0], error) ||
         Path(command[0]).filename() == "trace.json" || command[0].ends_with(".toml"))) {
      return argc;
    }
    *takers.at(words[0]) = command;
    return argc - static_cast<int>(command.size()) - 1;
  }

  CLI::App& add_command(const char* name, const char* job, const char* example, Command command,
                        bool uses_ranks = false) {
    CLI::App& subcommand = *app_.add_subcommand(name, job);
    subcommand.footer(fmt::format("Example: twinstep {}", example));
    if (subcommand.get_name() != "report") {
      add_output(subcommand, Output::json, "Write the result to this file");
    }
    subcommand.callback([this, command = std::move(command), uses_ranks] {
      invocation_.command = command;
      invocation_.uses_ranks = uses_ranks;
    });
    return subcommand;
  }

  void add_output(CLI::App& command, Output kind, const char* help) {
    const auto keep = [this, kind](const std::string& path) { invocation_.outputs[kind] = path; };
    // Kept as soon as it is parsed, so that a usage error can still void an earlier result there.
    command.add_option_function<std::string>(name_of(kind), keep, help)
        ->type_name("FILE")
        ->trigger_on_parse();
  }

  void add_verdict_outputs(CLI::App& command, bool timed = false) {
    add_output(command, Output::junit, "Write the verdicts as JUnit XML");
    add_output(command, Output::markdown, "Write them as a pull-request comment");
    add_output(command, Output::report, "Draw them as an HTML page");
    if (timed) add_output(command, Output::benchmark_json, "Write times as Google Benchmark does");
  }

  void add_run() {
    CLI::App& run = add_command(
        "run", "Run the optimized trainer beside the reference; judge agreement and speed",
        "run scenarios/quick/llama-packed.toml --set zero.ranks=3",
        [this](Ranks* launched) {
          run_.launched = launched;
          return run_command(run_);
        },
        /*uses_ranks=*/true);
    run.add_option("scenarios", run_.paths, "Scenario files or folders (default: the quick set)")
        ->type_name("PATH");
    add_verdict_outputs(run, /*timed=*/true);
    add_overrides(run, run_);
    add_require(run, run_.demands, "none");
    run.add_flag("--strict", run_.demands.strict, "Exit 1 if there is a warning");
    run.add_option("--min-time", run_.min_time, "Time each scenario for at least this long")
        ->type_name("SECONDS")
        ->check(number_from(0))
        ->capture_default_str();
  }

  void add_check() {
    CLI::App& check = add_command(
        "check", "Judge a training script (check -- COMMAND), or a trace of any trainer",
        "check --json result.json -- python harness/python/examples/train.py",
        [this](Ranks*) { return check_command(check_); });
    CLI::Option* trace = check.add_option("trace", check_.trace, "A folder with trace.json");
    add_verdict_outputs(check);
    add_require(check, check_.demands, "gradient,update with a command");
    add_accept(check, check_.demands);
    check.add_flag("--strict", check_.demands.strict, "Exit 1 if there is a warning");

    add_script_options(check, check_, trace);
    check.parse_complete_callback([this, trace] {
      if (trace->empty() == check_.recording.command.empty())
        throw CLI::ValidationError("check: name a trace, or give -- and a command, but not both");
    });
  }

  void add_watch() {
    CLI::App& watch = add_command(
        "watch", "Stay on in a real run (watch -- COMMAND), and explain where it goes wrong",
        "watch --out watched -- python harness/python/examples/train.py",
        [this](Ranks*) { return watch_command(watch_); });
    add_script_options(watch, watch_);
    add_accept(watch, watch_.demands);
    add_output(watch, Output::report, "Draw the run as an HTML page, once it has ended");
    watch.parse_complete_callback([this] {
      if (watch_.command.empty()) throw CLI::ValidationError("watch: give -- and a command");
    });
  }

  void add_repro() {
    CLI::App& repro = add_command("repro", "Reproduce known training bugs, broken beside fixed",
                                  "repro missing-division --set precision=bf16", [this](Ranks*) {
                                    return list_bugs_ ? list_bugs_command() : repro_command(repro_);
                                  });
    CLI::App& which = *repro.add_option_group("Which bugs")->require_option(1);
    which.add_option("names", repro_.names, "Bugs by name, or their scenario files")
        ->type_name("NAME");
    which.add_flag("--all", repro_.all, "Every bug of the catalogue");
    CLI::Option* list = which.add_flag("--list", list_bugs_, "Print the catalogue");
    add_verdict_outputs(repro);
    for (const Output kind : {Output::junit, Output::markdown, Output::report}) {
      repro.get_option(name_of(kind))->excludes(list);
    }
    add_overrides(repro, repro_);
    repro.add_flag_callback(
        "--no-scripts", [this] { repro_.scripts = false; },
        "With --all, leave out the bugs that are PyTorch scripts");
    repro.add_option("--seeds", repro_.seeds, "Try this many seeds, and count the catches")
        ->check(count())
        ->capture_default_str();
  }

  void add_sweep() {
    CLI::App& sweep = add_command("sweep", "Judge random scenarios, and shrink any that fails",
                                  "sweep --seed 7 --count 50 --fault missing-division  # exits 1",
                                  [this](Ranks*) { return sweep_command(sweep_); });
    sweep.add_option("--seed", sweep_.seed)->capture_default_str();
    sweep.add_option("--count", sweep_.count, "Of scenarios")
        ->check(count())
        ->capture_default_str();
    sweep
        .add_option("--fault", sweep_.fault,
                    "Search for this fault's trigger, and stop at the first")
        ->type_name("NAME");
    sweep.add_option("--out", sweep_.out, "Where shrunk scenarios are written")
        ->type_name("DIR")
        ->capture_default_str();
    add_verdict_outputs(sweep);
    add_overrides(sweep, sweep_);
  }

  void add_train() {
    CLI::App& train = add_command(
        "train", "Train with the optimized trainer alone; resumes from the folder's checkpoint",
        "train scenarios/quick/llama-packed.toml --out my-run --set steps=200",
        [this](Ranks* launched) {
          train_.launched = launched;
          return train_command(train_);
        },
        /*uses_ranks=*/true);
    train.add_option("scenario", train_.scenario)->required();
    train.add_option("--out", train_.out, "For checkpoints, the log and the model")
        ->type_name("DIR")
        ->required();
    add_verdict_outputs(train);
    add_overrides(train, train_);
    train
        .add_option("--peak-tflops", train_.peak_tflops,
                    "One rank's peak, for utilisation (default: a measured matrix product)")
        ->check(number_from(1e-9));
  }

  void add_bench() {
    CLI::App& bench = add_command(
        "bench", "Time a scenario by technique; or, after --, time and count your script",
        "bench scenarios/quick/llama-packed.toml --versus zero.ranks=2",
        [this](Ranks*) { return bench_command(bench_); });
    CLI::Option* scenario = bench.add_option("scenario", bench_.scenario);
    add_verdict_outputs(bench, /*timed=*/true);
    add_overrides(bench, bench_);
    bench.add_flag_callback(
        "--no-ladder", [this] { bench_.ladder = false; }, "Leave out the rungs below the scenario");
    bench.add_flag_callback(
        "--no-reference", [this] { bench_.reference = false; },
        "Leave out the reference, and so the speed-ups");
    add_repeatable(bench, "--versus", bench_.versus,
                   "Also time it with these keys changed; repeatable")
        ->type_name("'KEY=VALUE ...'");
    add_repeatable(bench, "--peer", bench_.peers,
                   "Also time another trainer; repeatable. See docs/reference/commands.md")
        ->type_name("NAME=COMMAND");
    bench
        .add_option("--budget", bench_.budget, "After two rounds, begin none that would end later")
        ->type_name("SECONDS")
        ->check(number_from(0))
        ->capture_default_str();
    bench.add_option("--rounds", bench_.rounds, "At most this many")
        ->check(count(2))
        ->capture_default_str();
    bench.add_option("--trace", bench_.trace, "Write a Chrome trace of one step to this file")
        ->type_name("FILE");
    for (const char* name :
         {"--set", "--no-ladder", "--no-reference", "--versus", "--peer", "--rounds", "--trace"})
      bench.get_option(name)->needs(scenario);
    add_script_options(bench, bench_.script, scenario);
  }

  void add_gate() {
    CLI::App& gate = add_command("gate", "Fail if a change makes training wrong or slower",
                                 "gate --base main scenarios/quick/llama-packed.toml --budget 60",
                                 [this](Ranks*) { return gate_command(gate_); });
    gate_.min_time = 0;  // a gate times head against base, not against the reference
    gate_.builtin_set = "regression";
    CLI::Option* scenarios =
        gate.add_option("scenarios", gate_.paths,
                        "Scenario files or folders (default: the regression set)")
            ->type_name("PATH");
    add_verdict_outputs(gate, /*timed=*/true);
    add_overrides(gate, gate_);
    gate_.demands.required = training_stages();
    add_require(gate, gate_.demands, "gradient,update");
    add_accept(gate, gate_.demands);
    CLI::App& base = *gate.add_option_group("Against what")->require_option(1);
    base.add_option("--base", gate_.base, "A git revision, built in the cache")->type_name("REV");
    base.add_option("--base-program", gate_.base_program, "Another twinstep program")
        ->type_name("FILE");
    CLI::Option* base_command = base.add_option("--base-command", gate_.base_command,
                                                "Any shell command, timed as a whole");
    gate.add_option("--head-command", gate_.head_command, "The one that must not be slower")
        ->needs(base_command)
        ->excludes(scenarios, "--set");
    base_command->needs(gate.get_option("--head-command"));
    for (const char* name : {"--base", "--base-program", "--base-command", "--head-command"}) {
      gate.get_option(name)->check(not_blank());
    }
    add_script_options(gate, gate_, base_command);
    gate.add_option("--max-slowdown", gate_.rules.max_slowdown, "That is allowed (default: 5%)")
        ->type_name("PERCENT")
        ->transform(share());
    gate.add_option("--budget", gate_.rules.budget, "Of timing, for all scenarios together")
        ->type_name("SECONDS")
        ->check(number_from(0))
        ->capture_default_str();
    gate.add_flag("--strict", gate_.rules.strict, "Exit 3 if the answer is inconclusive");
  }

  void add_report() {
    CLI::App& report = add_command("report", "Draw results as one HTML page",
                                   "report result.json --out report.html",
                                   [this](Ranks*) { return report_command(report_); });
    report.add_option("results", report_.results, "What --json wrote")->required();
    report.add_option("--out", report_.out, "The page")->type_name("FILE.html")->required();
    report.add_option("--figures", report_.figures, "For the figures (default: FILE-figures)")
        ->type_name("DIR");
    report.add_option("--format", report_.format, "Of the figures")
        ->check(CLI::IsMember({"png", "svg"}))
        ->capture_default_str();
  }

  void add_pack() {
    CLI::App& pack = add_command("pack", "Pack a data file, or a CSV of length,count, into rows",
                                 "pack scenarios/examples/train.jsonl --max-length 256",
                                 [this](Ranks*) { return pack_command(pack_); });
    pack.add_option("file", pack_.data.path)->required();
    pack.add_option("--max-length", pack_.data.max_length, "Tokens in a row")
        ->required()
        ->check(count());
    pack.add_option("--batch", pack_.documents, "Documents in a step, for shared prefixes")
        ->check(count())
        ->capture_default_str();
    add_record_options(pack, pack_.data);
  }

  void add_flops() {
    CLI::App& flops = add_command(
        "flops", "Count a model's parameters, and a step's FLOPs in each convention",
        "flops scenarios/examples/gpt2 --length 1024 --batch 8 --step-time 0.05 --peak-tflops 312",
        [this](Ranks*) { return flops_command(flops_); });
    flops
        .add_option("config", flops_.config,
                    "A Hugging Face config.json, its folder, or a name on the hub")
        ->required();
    flops
        .add_option("--length", flops_.length,
                    "Tokens in a document; with --data, the most (default: the model's positions)")
        ->check(count());
    flops
        .add_option("--batch", flops_.batch, "Documents in the step (default: 1; with --data, all)")
        ->check(count());
    flops.add_option("--data", flops_.data.path, "Count the first documents of this data file")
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
        [this](Ranks*) { return memory_command(memory_); });
    memory
        .add_option("scenario", memory_.scenario,
                    "A scenario; or a config.json, its folder, or a name on the hub")
        ->required();
    add_overrides(memory, memory_);
    memory
        .add_option("--micro-batches", memory_.micro_batches,
                    "Per rank and step, for the JSON's transfers")
        ->check(count())
        ->capture_default_str();
    const auto rate = [&](const char* name, std::optional<double>& value, const char* help) {
      return memory.add_option(name, value, help)->check(number_from(1e-9));
    };
    const std::array rates{
        rate("--bus-gbps", memory_.bus_gbps, "GB/s to the device, for an offloaded update's wait"),
        rate("--host-gbps", memory_.host_gbps, "GB/s of the host's memory, for one rank"),
        rate("--device-tflops", memory_.device_tflops, "TFLOP/s that the device reaches")};
    for (size_t i = 0; i < rates.size(); ++i) rates[i]->needs(rates[(i + 1) % rates.size()]);
  }

  CLI::App app_{
      "Twinstep: does the fast trainer compute the same thing, and how much faster is it?"};
  Invocation invocation_;
  RunRequest run_;
  CheckRequest check_;
  WatchRequest watch_;
  ReproRequest repro_;
  bool list_bugs_ = false;
  SweepRequest sweep_;
  TrainRequest train_;
  BenchRequest bench_;
  GateRequest gate_;
  ReportRequest report_;
  PackRequest pack_;
  FlopsRequest flops_;
  MemoryRequest memory_;
};

}  // namespace

Invocation parse_arguments(int argc, char** argv) {
  static Parser parser;
  return parser.parse(argc, argv);
}

}  // namespace twinstep
