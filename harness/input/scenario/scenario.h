#pragma once

#include "harness/input/data/data_spec.h"
#include "harness/input/scenario/library_model.h"
#include "harness/io/files.h"
#include "harness/io/settings.h"
#include "harness/spec/comparison.h"
#include "harness/spec/families/config.h"
#include "harness/spec/training_spec.h"

namespace twinstep {

enum class Action : uint8_t { restart, kill, overflow };
constexpr auto names_of(Action) { return names("restart", "kill", "overflow"); }

/// One line of a scenario's script.
struct ScriptEvent {
  int64_t after_step = 0;
  Action action = Action::restart;
  int rank = 0;              // kill, overflow
  std::optional<int> ranks;  // restart
  std::optional<int> stage;  // restart
  bool in_save = false;      // kill: rank 0, between two files of a checkpoint
};

enum class ScriptOracle : uint8_t { base, resume };
constexpr auto names_of(ScriptOracle) { return names("base", "resume"); }

/// What a scenario of the catalogue says of its bug (docs/reference/scenarios.md).
struct Bug {
  std::string family;
  std::string source;
  std::string trigger;
  std::string note;            // where this differs from the source
  std::string not_applicable;  // the reason, if the bug cannot happen in this trainer
  Stage stage = Stage::start;  // at which it must show
  std::optional<int64_t> step;
  std::string says;                    // words of the hint, or of a crash's message
  std::vector<std::string> hidden_by;  // KEY=VALUE that together take the trigger away
  std::optional<ModulePass> module;    // that must be named
  /// A PyTorch script that has the bug, in place of a broken part of our trainer.
  std::string script;
  ScriptOracle against = ScriptOracle::base;
};

/// A scenario file with its defaults filled in (docs/reference/scenarios.md).
struct Scenario {
  std::string name;
  Path file;  // empty if it came from none
  std::string description;
  TrainingSpec training;
  std::optional<int> threads;  // per rank
  std::optional<Path> model_path;
  std::optional<LibraryConfig> library_model;  // in place of `training.model`, to be counted
  DataSpec data;
  std::optional<Path> prepared_data;  // see Dataset::prepared_copy
  double stall_seconds = 20;          // a rank that shows no sign of life for this long has stalled
  double timeout_seconds = 600;       // the longest that a rank waits for the others
  std::optional<int64_t> checkpoint_every;
  int64_t checkpoints_kept = 2;
  std::vector<ScriptEvent> events;  // in the order of their steps
  bool timed = true;                // else `run` and `gate` only judge it
  std::optional<double> min_speedup;
  std::string fault;  // a broken part to put into the optimized trainer
  double fault_size = 0.02;
  std::optional<Bug> bug;

  std::vector<std::string> notices;  // what the user should know about how it was read

  /// Whether the script makes step `step` overflow.
  bool overflows_in(int64_t step) const;
  /// Whether the run then ends, saves or is interrupted.
  bool pauses_after(int64_t step) const;
};

/// `overrides` are the KEY=VALUE of --set. Throws InputError.
Scenario load_scenario(const Path& file, const std::vector<std::string>& overrides = {},
                       ConfigUse use = ConfigUse::train);
/// To be counted, not run: the model of a config.json, with every other key at its default.
Scenario scenario_of_config(const Path& config, const std::vector<std::string>& overrides);

/// Every key with its value, and paths absolute. `scenario_from_json` reads it back.
Json scenario_json(const Scenario& scenario);
Scenario scenario_from_json(const Json& json, const std::string& name);

/// A folder of the scenarios that come with the program, such as "quick".
Path builtin_scenarios(const std::string& purpose);
/// The scenario files in a folder and below it, in order.
std::vector<Path> scenarios_in(const Path& folder);

}  // namespace twinstep
