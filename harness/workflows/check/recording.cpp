#include "harness/workflows/check/recording.h"

#include "harness/io/errors.h"
#include "harness/io/json.h"
#include "harness/io/process/places.h"
#include "harness/io/process/process_tree.h"
#include "harness/io/process/shell.h"

#include <set>

namespace twinstep {
namespace {

constexpr double kSecondsBetweenLooks = 0.02;

/// What the command's Python processes report, a line of JSON each (twinstep/attach.py).
class Events {
 public:
  explicit Events(const Path& file) {
    write_atomically(file, {});
    lines_.open(file);
  }

  void read_new(Observer& observer) {
    lines_.clear();
    for (char c = 0; lines_.get(c);) {
      line_ += c;
      if (c != '\n') continue;
      const Json event = Json::parse(std::exchange(line_, {}));
      const std::string kind = event.at("event");
      const std::string text = event.value("text", "");
      if (kind == "progress") observer.milestone(text);
      if (kind == "bad_input") throw InputError("{}", text);
      if (kind == "error" && !error_) error_ = text;
      seen_.insert(kind);
    }
  }

  bool has(const std::string& kind) const { return seen_.contains(kind); }
  const std::optional<std::string>& error() const { return error_; }

 private:
  std::ifstream lines_;
  std::string line_;  // which a process may still be writing
  std::set<std::string> seen_;
  std::optional<std::string> error_;
};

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

Json recorder_options(const RecordingRequest& request, const Demands& demands, const Path& trace,
                      const Path& scratch) {
  Json options{{"trace", std::filesystem::absolute(trace)},
               {"scratch", scratch},
               {"steps", request.steps},
               {"skip", request.skip},
               {"weighting", request.weighting},
               {"loss", absolute_function("--loss", request.loss)},
               {"reference", absolute_function("--reference", request.reference)},
               {"strict", demands.strict},
               {"require", Json::array()}};
  for (const Stage stage : demands.required.value_or(training_stages()))
    options["require"].push_back(name_of(stage));
  return options;
}

std::string why_no_step(const Events& events, int64_t skip) {
  if (events.has("update")) return fmt::format("it ended within the {} updates of --skip", skip);
  if (events.has("backward")) return "it ran backward, but no torch.optim.Optimizer took a step";
  if (events.has("torch")) return "it ended without training";
  if (events.has("python")) return "it never imported PyTorch";
  return "no Python of it loaded the recorder, which comes by PYTHONPATH; if it does start one, "
         "let it add to that variable instead of replacing it, and leave out -I, -E and -S";
}

}  // namespace

std::optional<std::string> record_command(const RecordingRequest& request, const Demands& demands,
                                          const Path& trace, const TemporaryFolder& scratch,
                                          Observer& observer) {
  const Path& folder = scratch.path();
  const char* path = std::getenv("PYTHONPATH");
  std::string python_path = shipped_recorder() / "_site";
  if (path != nullptr && *path != '\0') python_path += std::string(":") + path;
  Events events(folder / "events.jsonl");
  observer.milestone("starting " + shell_words(request.command));
  // The command is killed and cannot clean up, so its temporary files go with our folder.
  std::filesystem::create_directory(folder / "tmp");
  ProcessTree tree(
      request.command,
      {"TWINSTEP_RECORD=" + to_text(recorder_options(request, demands, trace, folder)),
       "TWINSTEP_PROGRAM=" + own_program().string(), "PYTHONPATH=" + python_path,
       "PYTHONDONTWRITEBYTECODE=1", "PYTHONUNBUFFERED=1", "TMPDIR=" + (folder / "tmp").string()},
      scratch);
  std::optional<int> code;
  while (!code && !events.has("done") && !events.error()) {
    code = tree.wait_for(kSecondsBetweenLooks);
    events.read_new(observer);
  }
  if (events.error() || events.has("done")) return events.error();
  if (code != 0) return fmt::format("the command failed with exit code {}", code.value_or(0));
  if (events.has("recorded")) return std::nullopt;
  return "the command took no step: " + why_no_step(events, request.skip);
}

}  // namespace twinstep
