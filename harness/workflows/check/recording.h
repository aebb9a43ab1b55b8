#pragma once

#include "harness/io/files.h"
#include "harness/io/json.h"
#include "harness/io/observer.h"
#include "harness/io/process/protection/file_protection.h"
#include "harness/spec/assurance.h"

namespace twinstep {

inline constexpr int64_t kUsualSteps = 3;
inline constexpr int64_t kUsualStepsAroundResume = 8;

/// Whether a large step may be sampled.
enum class Effort : uint8_t { quick, full };
constexpr auto names_of(Effort) { return names("quick", "full"); }

/// A training script to start unedited, which of its updates to record, and what judges them.
struct RecordingRequest {
  std::vector<std::string> command;
  std::optional<int64_t> steps;
  int64_t skip = 0;
  std::optional<double> timeout;  // seconds
  bool keep_files = false;        // the command's writes stand
  Effort effort = Effort::quick;

  std::string weighting;  // empty: as the recorder finds it
  std::string loss;       // FILE.py:FUNCTION, like the next two
  std::string reference;
  std::string map;

  std::string base;  // a shell command, like the next
  std::string resume;

  int64_t steps_to_record() const {
    return steps.value_or(resume.empty() ? kUsualSteps : kUsualStepsAroundResume);
  }
};

/// The flags that make this request, but for its command.
std::vector<std::string> recording_words(const RecordingRequest& recording);

/// The script's file or module, or else the program.
std::string name_of_command(const std::vector<std::string>& command);

/// The words that run a shell command.
std::vector<std::string> in_shell(const std::string& command);

/// For one run of the request's command, which writes for us in these folders. Null if its files
/// are to be kept.
std::unique_ptr<FileProtection> protection_for(const RecordingRequest& request,
                                               const std::vector<Path>& writable);

/// Why a command could not be recorded to the end. The steps that it did record are whole.
struct RecordingFailure {
  std::string reason;
  bool hung = false;
  std::string operation;      // that raised in fp64, if one did
  bool unsampled = false;     // it was being sampled, and would have to be recorded whole
  bool not_by_token = false;  // but its blocks may be sampled
};

using OnStep = std::function<bool(const std::function<void(size_t run)>& ask)>;

/// Runs the command until the recorder has written those updates to `trace`, and ends it. `role`
/// has further options of twinstep/attach.py. With `on_step`, the script pauses after each step.
/// That is then given a way to ask it for plain runs, and says whether to go on. Throws InputError.
std::optional<RecordingFailure> record_command(const RecordingRequest& request,
                                               const Demands& demands, const Path& trace,
                                               const Json& role, const FileProtection* protection,
                                               Observer& observer, const OnStep& on_step = {});

}  // namespace twinstep
