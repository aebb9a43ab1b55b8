#include "harness/workflows/check/check.h"

#include "harness/input/trace/trace.h"
#include "harness/io/errors.h"
#include "harness/io/process/shell.h"
#include "harness/io/process/temporary_folder.h"
#include "harness/judge/noise/allowance.h"
#include "harness/timing/threads.h"
#include "harness/workflows/check/case_writer.h"
#include "harness/workflows/check/trace_check.h"
#include "harness/workflows/command_line.h"

#include <fmt/ranges.h>

#include <iterator>

namespace twinstep {
namespace {

// Base runs once in fp64 and twice for the noise, and more often near a failure.
constexpr size_t kUsualBaseSamples = 2;
constexpr size_t kMostBaseSamples = 5;

std::string repeat_line(const CheckRequest& request) {
  std::vector<std::string> words = demand_words(request.demands);
  words.insert(words.begin(), "check");
  const RecordingRequest& recording = request.recording;
  if (recording.command.empty()) words.push_back(request.trace);
  std::ranges::copy(recording_words(recording), std::back_inserter(words));
  if (!recording.command.empty()) words.emplace_back("--");
  words.insert(words.end(), recording.command.begin(), recording.command.end());
  return command_line(words);
}

bool has_steps(const Path& folder) {
  const auto is_step = [](const Path& file) {
    return glob_matches("step-*.json", file.filename());
  };
  std::error_code error;
  return std::ranges::any_of(std::filesystem::directory_iterator(folder, error), is_step);
}

void remove_trace(const Path& folder) {
  for (const Path& file : std::filesystem::directory_iterator(folder)) {
    if (file.filename() == "trace.json" || glob_matches("step-*", file.filename()))
      std::filesystem::remove(file);
  }
}

ScenarioResult unrecorded() { return {.setup = "-", .assurance = no_assurance()}; }

/// Records a script, runs what it is compared with, and judges.
class ScriptCheck {
 public:
  ScriptCheck(const CheckRequest& request, Path folder, Observer& observer)
      : request_(request.recording),
        demands_(request.demands),
        folder_(std::move(folder)),
        keeps_trace_(!request.out.empty()),
        case_folder_(request.case_folder),
        observer_(observer) {
    if (!request_.resume.empty() && !demands_.required) demands_.required = resume_stages();
  }

  ScenarioResult run() {
    ScenarioResult result = !request_.base.empty()     ? against_base()
                            : !request_.resume.empty() ? against_resumed()
                                                       : against_definitions();
    result.name = name_of_command(request_.command);
    if (failure_ || (result.steps.empty() && !result.first_divergence)) {
      result.stop(RunError("{}", failure_.value_or("the recorder wrote no step")));
    } else if (!result.first_divergence && request_.resume.empty() &&
               std::ssize(result.steps) < request_.steps_to_record()) {
      result.notices.push_back(fmt::format("only {} of {} steps could be recorded",
                                           result.steps.size(), request_.steps_to_record()));
    }
    if (!case_folder_.empty() && result.first_divergence)
      write_case(*result.first_divergence, result);
    return result;
  }

 private:
  Path material() const { return handover_.path() / "material"; }

  void write_case(const Divergence& failure, ScenarioResult& result) {
    observer_.milestone("making a case of the failure");
    const Comparisons step = result.steps.empty() ? Comparisons{} : result.steps.back().comparisons;
    CaseWriter writer(case_folder_, material() / std::to_string(result.steps.size()), failure, step,
                      !request_.keep_files);
    result.notices.push_back(writer.finish());
  }

  ScenarioResult judged() { return TraceCheck(folder_, demands_).finish(observer_); }

  // Discards what earlier runs wrote.
  const FileProtection* original_files() {
    protection_.reset();
    protection_ = protection_for(request_, {folder_, handover_.path()});
    return protection_.get();
  }

  Json with_material(Json role) const {
    if (!case_folder_.empty()) role["material"] = material();
    return role;
  }

  bool record_head(const Json& role, const OnStep& on_step = {}) {
    observer_.milestone("starting " + shell_words(request_.command));
    const auto failure = record_command(request_, demands_, folder_, with_material(role),
                                        original_files(), observer_, on_step);
    unsampled_ = failure && failure->unsampled ? failure : std::nullopt;
    if (failure && !unsampled_) failure_ = failure->reason;
    return has_steps(folder_);
  }

  // What stands in the way of sampling may show only in the middle of a step. The command then
  // starts again, which it cannot from files that it has changed.
  ScenarioResult against_definitions() {
    const bool may_sample = request_.effort == Effort::quick && !request_.keep_files;
    ScenarioResult result = judge_meanwhile({{"may_sample", may_sample}});
    if (unsampled_ && unsampled_->not_by_token && !result.first_divergence) {
      observer_.milestone("only its blocks can be sampled, since " + unsampled_->reason);
      remove_trace(folder_);
      result = judge_meanwhile({{"may_sample", true}, {"by_blocks", true}});
    }
    if (!unsampled_ || result.first_divergence) return result;
    const std::string reason = unsampled_->reason;
    observer_.milestone("its steps cannot be sampled, since " + reason);
    remove_trace(folder_);
    result = judge_meanwhile({{"may_sample", false}});
    result.notices.push_back("each step was checked whole, since " + reason);
    return result;
  }

  ScenarioResult judge_meanwhile(Json role) {
    std::optional<TraceCheck> check;
    role["may_go_on"] = !request_.steps;
    const bool has_more = record_head(role, [&](const AskForRun& ask) {
      if (!check) check.emplace(folder_, demands_);
      const bool passes = check->judge_next_step(ask);
      rest_threads();
      if (!keeps_trace_) check->remove_last_step();
      return passes || (keeps_trace_ && case_folder_.empty());
    });
    if (check) return check->finish(observer_);
    return has_more ? judged() : unrecorded();
  }

  ScenarioResult against_resumed() {
    const Json role{{"against", "resume"}};
    if (!record_head(role) || failure_) return unrecorded();
    RecordingRequest resumed = request_;
    resumed.command = in_shell(request_.resume);
    resumed.skip = 0;
    resumed.steps = request_.steps_to_record();
    observer_.milestone("resuming with " + request_.resume);
    const Path folder = folder_ / kResumedTrace;
    if (const auto failure =
            record_command(resumed, demands_, folder, role, protection_.get(), observer_))
      failure_ = "the resumed run: " + failure->reason;
    return has_steps(folder) ? judged() : unrecorded();
  }

  ScenarioResult against_base() {
    Json role{{"against", "base"}, {"handover", handover_.path()}};
    if (!record_head(role) || failure_) return unrecorded();
    // As it is written first, so that a failure in fp64 is known to come from that.
    if (!run_base(1, role) || !run_base(0, role)) return unrecorded();
    ScenarioResult result = judged();
    // Other data is a fault only if base would see the same without head's generators.
    if (result.first_divergence && result.first_divergence->comparison.stage == Stage::data) {
      role["own_generators"] = true;
      return run_base(2, role) ? judged() : unrecorded();
    }
    for (size_t run = 2; wants_run(run, result); ++run) {
      if (!run_base(run, role)) return unrecorded();
      result = judged();
    }
    return result;
  }

  bool wants_run(size_t run, const ScenarioResult& result) const {
    if (std::filesystem::exists(base_failure_file(folder_))) return false;
    if (!result.first_divergence) return run <= kUsualBaseSamples;
    const Comparison& failure = result.first_divergence->comparison;
    const bool by_noise = failure.stage == Stage::gradient || failure.stage == Stage::update;
    return by_noise && wants_sample({failure}, run - 1, kUsualBaseSamples, kMostBaseSamples);
  }

  bool run_base(size_t run, Json role) {
    RecordingRequest base = request_;
    base.command = in_shell(request_.base);
    role["base_run"] = run;
    observer_.milestone(fmt::format("running base {}: {}",
                                    run == 0 ? "in fp64" : "at head's precision", request_.base));
    const auto failure =
        record_command(base, demands_, folder_, with_material(role), original_files(), observer_);
    if (!failure) return true;
    if (run != 0 || failure->hung) {
      failure_ = "base: " + failure->reason;
      return false;
    }
    const std::string reason =
        failure->operation.empty()
            ? fmt::format("base runs as it is written, but not in fp64 ({})", failure->reason)
            : fmt::format("base cannot run in fp64, because of the operator {}",
                          failure->operation);
    write_atomically(base_failure_file(folder_),
                     {to_text({{"reason", reason + "; give it a plain way to do that"}})});
    return true;
  }

  const RecordingRequest& request_;
  Demands demands_;
  Path folder_;
  bool keeps_trace_;
  Path case_folder_;
  Observer& observer_;
  std::optional<std::string> failure_;
  std::optional<RecordingFailure> unsampled_;  // why the last run's steps could not be sampled
  TemporaryFolder handover_;
  std::unique_ptr<FileProtection> protection_;  // with what the last run wrote
};

ScenarioResult check_script(const CheckRequest& request, Observer& observer) {
  namespace fs = std::filesystem;
  if (std::error_code error; fs::exists(request.out, error) &&
                             (!fs::is_directory(request.out) || !fs::is_empty(request.out))) {
    throw InputError("--out {}: name a new or empty folder", request.out.string());
  }
  if (!request.case_folder.empty()) require_room_for_case(request.case_folder);
  const TemporaryFolder scratch;
  const Path folder = request.out.empty() ? scratch.path() / "trace" : request.out;
  if (std::error_code error; !fs::create_directories(folder, error) && error)
    throw InputError("--out {}: {}", folder.string(), error.message());
  return ScriptCheck(request, folder, observer).run();
}

}  // namespace

std::vector<std::string> demand_words(const Demands& demands) {
  std::vector<std::string> words;
  const std::vector<std::string> stages =
      required_names(demands.required.value_or(std::vector<Stage>{}), demands.defined);
  if (!stages.empty()) words = {"--require", fmt::format("{}", fmt::join(stages, ","))};
  if (!demands.accepted.empty())
    words.insert(words.end(),
                 {"--accept", fmt::format("{}", fmt::join(accepted_names(demands), ","))});
  if (demands.strict) words.emplace_back("--strict");
  return words;
}

ScenarioResult check_trainer(const CheckRequest& request, Observer& observer) {
  ScenarioResult result = request.recording.command.empty()
                              ? TraceCheck(request.trace, request.demands).finish(observer)
                              : check_script(request, observer);
  result.command = repeat_line(request);
  return result;
}

}  // namespace twinstep
