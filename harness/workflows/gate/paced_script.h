#pragma once

#include "harness/result/gate_result.h"
#include "harness/result/script_bench_result.h"
#include "harness/workflows/check/attached_command.h"
#include "harness/workflows/check/recording.h"

namespace twinstep {

/// What is measured beside a step's time. The last two slow it down.
enum class Measure : uint8_t { phases, modules, work };
constexpr auto names_of(Measure) { return names("phases", "modules", "work"); }

/// One step of a user's script, from the beginning of an update to that of the next.
struct ScriptStep {
  double seconds = 0;
  int64_t tokens = 0;          // of all ranks, with any padding that no mask shows
  int64_t resident_bytes = 0;  // the peaks so far, of the largest rank
  int64_t gpu_bytes = 0;
  int64_t ranks = 1;
  NamedSeconds phases;  // the mean over the ranks, like the next
  NamedSeconds modules;
  ScriptWork work;  // of all ranks

  /// What its work is taken to be proportional to.
  double size() const { return static_cast<double>(std::max<int64_t>(tokens, 1)); }
};

/// Its ranks, times, tokens and memory in those steps.
ScriptFigures figures_of(std::span<const ScriptStep> steps);

/// A training script that takes steps only in its turns (twinstep/timing/pacing.py). Between
/// them all its processes are stopped, so that its loaders cannot work ahead, nor its threads spin.
class PacedScript {
 public:
  /// Starts it. The documents of `data_ranks` count; if there are none, those of all.
  PacedScript(std::string name, const std::string& command, const std::vector<int64_t>& data_ranks,
              const RecordingRequest& request, Measure measure = Measure::phases);

  /// Waits until it is about to take its first update. False if that takes more than `patience`
  /// seconds. This and `take` throw RunError if it fails or hangs.
  bool await_start(double patience);
  /// Fewer if it ends.
  std::vector<ScriptStep> take(int64_t steps, double patience);

  /// Once it has started: its model, versions and commit as `tested`, and its `precision`.
  const Json& description() const { return description_; }
  bool has_ended() const { return ended_; }
  /// For one that ended before its first update.
  std::string why_no_step() const { return command_.why_no_step(0); }

 private:
  bool read_until_held(std::vector<ScriptStep>& steps, double patience);
  bool read_lines(std::vector<ScriptStep>& steps);

  std::string name_;
  TemporaryFolder scratch_;
  Descriptor turns_;
  Descriptor steps_;
  std::unique_ptr<FileProtection> protection_;
  AttachedCommand command_;
  Json description_ = Json::object();
  std::string line_;
  bool ended_ = false;
};

}  // namespace twinstep
