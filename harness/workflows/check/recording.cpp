#include "harness/workflows/check/recording.h"

#include "harness/io/errors.h"
#include "harness/workflows/check/attached_command.h"

#include <iterator>
#include <sstream>

namespace twinstep {
namespace {

constexpr double kSecondsBetweenLooks = 0.02;

std::string absolute_function(const char* flag, const std::string& given) {
  if (given.empty()) return given;
  const size_t colon = given.rfind(':');
  std::error_code error;
  if (colon == std::string::npos ||
      !std::filesystem::is_regular_file(given.substr(0, colon), error))
    throw InputError("{} {}: name a Python file and a function in it, as FILE.py:FUNCTION", flag,
                     given);
  return std::filesystem::absolute(given);
}

Json recorder_options(const RecordingRequest& request, const Demands& demands, const Path& trace) {
  Json options{
      {"trace", std::filesystem::absolute(trace)},
      {"steps", request.steps_to_record()},
      {"skip", request.skip},
      {"weighting", request.weighting},
      {"loss", absolute_function("--loss", request.loss)},
      {"reference", absolute_function("--reference", request.reference)},
      {"map", absolute_function("--map", request.map)},
      {"has_timeout", request.timeout.has_value()},
      {"strict", demands.strict},
      {"accept", accepted_names(demands)},
      {"require", required_names(demands.required.value_or(training_stages()), demands.defined)}};
  return options;
}

}  // namespace

std::vector<std::string> recording_words(const RecordingRequest& recording) {
  std::vector<std::string> words;
  for (const auto& [flag, value] :
       {std::pair{"--steps", recording.steps ? std::to_string(*recording.steps) : ""},
        {"--skip", recording.skip == 0 ? "" : std::to_string(recording.skip)},
        {"--timeout", recording.timeout ? fmt::format("{:g}", *recording.timeout) : ""},
        {"--base", recording.base},
        {"--map", recording.map},
        {"--resume", recording.resume},
        {"--weighting", recording.weighting},
        {"--loss", recording.loss},
        {"--reference", recording.reference}}) {
    if (!value.empty()) words.insert(words.end(), {flag, value});
  }
  if (recording.effort == Effort::full) words.insert(words.end(), {"--effort", "full"});
  if (recording.keep_files) words.emplace_back("--keep-files");
  return words;
}

// A launcher's module comes before the script's.
std::string name_of_command(const std::vector<std::string>& command) {
  std::vector<std::string> words = command;
  std::istringstream line(command.back());  // which may be a shell's
  words.insert(words.end(), std::istream_iterator<std::string>(line), {});
  std::string name = Path(command.at(0)).filename();
  for (size_t i = 0; i < words.size(); ++i) {
    const bool is_one_word = words[i].find(' ') == std::string::npos || i + 1 < command.size();
    if (is_one_word && (words[i].ends_with(".py") || words[i].ends_with(".sh")))
      return Path(words[i]).filename();
    if (i > 0 && words[i - 1] == "-m") name = words[i];
  }
  return name;
}

std::vector<std::string> in_shell(const std::string& command) { return {"sh", "-c", command}; }

std::unique_ptr<FileProtection> protection_for(const RecordingRequest& request,
                                               const std::vector<Path>& writable) {
  return request.keep_files ? nullptr : std::make_unique<FileProtection>(writable);
}

std::optional<RecordingFailure> record_command(const RecordingRequest& request,
                                               const Demands& demands, const Path& trace,
                                               const Json& role, const FileProtection* protection,
                                               Observer& observer, const OnStep& on_step) {
  Json options = recorder_options(request, demands, trace);
  options.update(role);
  options["judged_meanwhile"] = static_cast<bool>(on_step);
  const TemporaryFolder scratch;
  AttachedCommand command(request.command, options, scratch, request.timeout, protection);
  // twinstep/recording/questions.py reads it.
  const auto tell = [&](const Json& question) {
    write_atomically(scratch.path() / "question.json", {to_text(question)});
    command.note_life();
  };
  const auto ask = [&](size_t run) {
    tell({{"run", run}});
    while (!command.take("answered")) {
      if (!command.watch(kSecondsBetweenLooks, observer))
        throw RunError("{}", command.failure().value_or("the command ended during a replay"));
    }
  };
  while (command.watch(kSecondsBetweenLooks, observer) && !command.has("done") &&
         !command.has("unsampled")) {
    if (command.take("paused")) tell({{"stop", !on_step(ask)}});
  }
  if (command.has("unsampled")) {
    return RecordingFailure{.reason = command.text_of("unsampled"),
                            .unsampled = true,
                            .not_by_token = command.has("not_by_token")};
  }
  if (auto reason = command.failure()) {
    return RecordingFailure{.reason = std::move(*reason),
                            .hung = command.has_hung(),
                            .operation = command.text_of("operator")};
  }
  if (command.has("recorded") || command.has("done")) return std::nullopt;
  return RecordingFailure{"the command took no step: " + command.why_no_step(request.skip)};
}

}  // namespace twinstep
