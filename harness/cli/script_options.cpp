#include "harness/cli/script_options.h"

namespace twinstep {
namespace {

std::array<CLI::Option*, 4> add_running_options(CLI::App& command, RecordingRequest& recording,
                                                const char* steps) {
  return {
      command.add_option("--steps", recording.steps, steps)->check(count()),
      command.add_option("--skip", recording.skip, "The updates to let pass first")
          ->check(count(0)),
      command
          .add_option("--timeout", recording.timeout,
                      "A script has hung after this long without a pass (default: by what it does)")
          ->type_name("SECONDS")
          ->check(number_from(1)),
      command.add_flag(
          "--keep-files", recording.keep_files,
          "Let what a script writes, replaces and deletes stand (default: discard it)")};
}

std::vector<CLI::Option*> add_recording_options(CLI::App& command, RecordingRequest& recording,
                                                CLI::Option* base) {
  const std::array running = add_running_options(
      command, recording, "The updates to judge (default: 3; around a resume, 8)");
  std::vector<CLI::Option*> options(running.begin(), running.end());
  options.push_back(
      command
          .add_option("--map", recording.map,
                      "From head's tensors, those that base names or arranges differently")
          ->type_name("FILE.py:FUNCTION")
          ->needs(base));
  return options;
}

CLI::Option* add_peak(CLI::App& command, std::optional<double>& tflops) {
  return command
      .add_option("--peak-tflops", tflops,
                  "One rank's peak, for utilisation (default: the processor's, measured)")
      ->check(number_from(1e-9));
}

CLI::Option* add_effort(CLI::App& command, Effort& effort) {
  return command
      .add_option_function<std::string>(
          "--effort",
          [&effort](const std::string& name) {
            effort = name == name_of(Effort::full) ? Effort::full : Effort::quick;
          },
          "quick (the default) samples a large step; full checks every row and element")
      ->check(CLI::IsMember({name_of(Effort::quick), name_of(Effort::full)}));
}

CLI::Option* add_case(CLI::App& command, Path& folder) {
  return command
      .add_option("--case", folder,
                  "Write the failing module, loss or update there, with its data and a script")
      ->type_name("DIR");
}

}  // namespace

void add_script_options(CLI::App& watch, WatchRequest& request) {
  watch.add_option("--out", request.out, "Keep result.json and each step's numbers in this folder")
      ->type_name("DIR")
      ->required();
  watch
      .add_option("--every", request.every,
                  "Judge a step this often (default: in about 1% of the run's time)")
      ->type_name("STEPS")
      ->check(count());
  watch.add_flag("--stop", request.stop, "End the run at the first incident");
  add_effort(watch, request.effort);
  add_case(watch, request.case_folder);
}

void add_script_options(CLI::App& check, CheckRequest& request, CLI::Option* trace) {
  RecordingRequest& recording = request.recording;
  CLI::Option* base = check
                          .add_option("--base", recording.base,
                                      "A plain way to run the same training, as the oracle")
                          ->type_name("'COMMAND'")
                          ->check(not_blank());
  CLI::Option* resume =
      check
          .add_option("--resume", recording.resume,
                      "Goes on from a checkpoint of the command, and must go on as that does")
          ->type_name("'COMMAND'")
          ->check(not_blank())
          ->excludes(base);
  const std::array of_a_definition{
      check
          .add_option("--weighting", recording.weighting,
                      "What the loss must be a mean over (default: as it is found)")
          ->check(CLI::IsMember({"token", "sequence"})),
      check.add_option("--loss", recording.loss, "The loss, as a function of logits and targets")
          ->type_name("FILE.py:FUNCTION"),
      check.add_option("--reference", recording.reference, "A function that builds a plain model")
          ->type_name("FILE.py:FUNCTION")};
  for (CLI::Option* option : of_a_definition) option->excludes(trace, base, resume);
  for (CLI::Option* option : add_recording_options(check, recording, base)) option->excludes(trace);
  add_effort(check, recording.effort)->excludes(trace);
  add_case(check, request.case_folder)->excludes(trace, resume);
  CLI::Option* out =
      check.add_option("--out", request.out, "Keep the trace in this folder")->type_name("DIR");
  trace->excludes(base, resume, out);
}

void add_script_options(CLI::App& gate, GateRequest& request, CLI::Option* base_command) {
  CLI::Option* judge =
      gate.add_flag("--judge", request.judge,
                    "The commands train: judge head by base, and time their steps alone")
          ->needs(base_command);
  for (CLI::Option* option : add_recording_options(gate, request.recording, judge))
    option->needs(judge);
  add_peak(gate, request.peak_tflops)->needs(judge);
}

void add_script_options(CLI::App& bench, ScriptBenchRequest& request, CLI::Option* scenario) {
  for (CLI::Option* option :
       add_running_options(bench, request.recording, "A script's steps to time (default: 20)"))
    option->excludes(scenario);
  add_peak(bench, request.peak_tflops)->excludes(scenario);
}

}  // namespace twinstep
