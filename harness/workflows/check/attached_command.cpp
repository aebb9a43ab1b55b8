#include "harness/workflows/check/attached_command.h"

#include "harness/io/errors.h"
#include "harness/io/process/places.h"
#include "harness/io/process/shell.h"

namespace twinstep {
namespace {

// A command that only waits has hung after this long: before its first pass, and after it.
constexpr double kIdleSecondsAtStart = 60;
constexpr double kIdleSeconds = 30;
constexpr double kSecondsForOtherMachines = 600;  // whose work cannot be seen from here
// Ranks and launchers poll while they wait, and a download takes little of a processor.
constexpr double kBusyShare = 0.1;
constexpr double kBusyBytes = 1 << 20;
// One that computes without calling its model has: before its first update, when it may be
// compiling; and later, unless it has been as silent before.
constexpr double kSilentSecondsAtStart = 600;
constexpr double kSilentSeconds = 60;
constexpr double kSilenceFactor = 10;
// A command may prepare its data for hours. After this long the user is told what is awaited.
constexpr double kSecondsUntilWaitIsTold = 30;
// With less room than this, a failure probably comes from that.
constexpr uintmax_t kLittleRoom = 16 << 20;

constexpr const char* kHowToAttach =
    "let it add to that variable instead of replacing it, and leave out -I, -E and -S";

std::ifstream open_events(const Path& file) {
  write_atomically(file, {});
  return std::ifstream(file);
}

std::vector<std::string> environment_for(Json options, const Path& scratch, bool is_protected) {
  options["scratch"] = scratch;
  options["protected"] = is_protected;
  std::vector<std::string> variables = recorder_environment(options);
  variables.insert(variables.end(), {"PYTHONDONTWRITEBYTECODE=1", "PYTHONUNBUFFERED=1"});
  return variables;
}

std::string note_on_room(const Path& scratch) {
  std::error_code error;
  if (std::filesystem::space(scratch, error).available >= kLittleRoom) return "";
  return fmt::format(
      "; {} is full, and holds all that the command writes, so choose another TMPDIR",
      scratch.parent_path().string());
}

}  // namespace

std::vector<std::string> recorder_environment(const Json& options) {
  const char* path = std::getenv("PYTHONPATH");
  std::string python_path = shipped_recorder() / "_site";
  if (path != nullptr && *path != '\0') python_path += std::string(":") + path;
  return {"TWINSTEP_RECORD=" + to_text(options), "TWINSTEP_PROGRAM=" + own_program().string(),
          "PYTHONPATH=" + python_path};
}

AttachedCommand::AttachedCommand(const std::vector<std::string>& command, Json options,
                                 const TemporaryFolder& scratch, std::optional<double> timeout,
                                 const FileProtection* protection)
    : scratch_(scratch.path()),
      lines_(open_events(scratch_ / "events.jsonl")),
      tree_(command, environment_for(std::move(options), scratch_, protection != nullptr), scratch,
            protection),
      timeout_(timeout) {}

bool AttachedCommand::watch(double seconds, Observer& observer) {
  if (!exit_code_) exit_code_ = tree_.wait_for(seconds);
  read_events(observer);
  if (!exit_code_ && since_look_.seconds() > 1) {
    since_look_ = {};
    if (!has("alive")) look_for_unattached_python();
    look_for_hang();
  }
  if (!has("alive") && since_start_.seconds() > kSecondsUntilWaitIsTold &&
      !std::exchange(told_of_wait_, true)) {
    observer.milestone(fmt::format("waiting for the command to {}; --timeout would limit that",
                                   has("torch") ? "call a model" : "import PyTorch"));
  }
  return !exit_code_ && !hang_ && !has("error");
}

void AttachedCommand::read_events(Observer& observer) {
  lines_.clear();
  for (char c = 0; lines_.get(c);) {
    line_ += c;
    if (c != '\n') continue;
    const Json event = Json::parse(std::exchange(line_, {}));
    const std::string kind = event.at("event");
    const std::string text = event.value("text", "");
    if (kind == "progress") observer.milestone(text);
    if (kind == "bad_input") throw InputError("{}", text);
    if (kind == "writing" || kind == "recorded" || kind == "measured" || kind == "answered")
      in_oracle_ = kind == "writing";
    // A launcher that starts one Python after another is no nearer to training.
    if (!has(kind) || (kind != "python" && kind != "torch")) note_life();
    // Later errors follow from the first.
    if ((kind != "error" && kind != "exception") || !has(kind)) events_[kind] = text;
  }
}

void AttachedCommand::note_life() {
  longest_silence_ = std::max(longest_silence_, since_event_.seconds());
  since_event_ = since_work_ = {};
}

// sitecustomize.py maps itself into memory, so its forked children show it too.
void AttachedCommand::look_for_unattached_python() {
  for (const pid_t process : tree_.members()) {
    const std::string map = memory_map_of(process);
    // A map that was cut short, by the process's end, lacks the stack that comes last.
    const auto maps = [&](const char* name) { return map.find(name) != std::string::npos; };
    if (!maps("/libtorch_python.so") || maps("/_site/sitecustomize.py") || !maps("[stack]"))
      continue;
    events_.try_emplace(
        "error", fmt::format("`{}` has imported PyTorch without the recorder, which comes by "
                             "PYTHONPATH; {}",
                             shell_words(command_of(process)), kHowToAttach));
  }
}

void AttachedCommand::look_for_hang() {
  const double least = has("machines") ? kSecondsForOtherMachines : 0;
  const double idle_limit =
      timeout_.value_or(std::max(least, has("alive") ? kIdleSeconds : kIdleSecondsAtStart));
  const ProcessUsage usage = tree_.usage();
  if (std::abs(usage.processor_seconds - usage_.processor_seconds) > kBusyShare * idle_limit ||
      std::abs(usage.bytes_moved - usage_.bytes_moved) > kBusyBytes) {
    usage_ = usage;
    since_work_ = {};
  }
  const double silence_limit = timeout_.value_or(
      has("update") ? std::max({least, kSilentSeconds, kSilenceFactor * longest_silence_})
                    : kSilentSecondsAtStart);
  const char* advice = "if it is only slow, raise --timeout";
  if (since_work_.seconds() > idle_limit) {
    hang_ = fmt::format("the command hangs: all its processes have been waiting for {:g} s; {}",
                        idle_limit, advice);
  } else if ((timeout_ || (has("alive") && !in_oracle_)) &&
             since_event_.seconds() > silence_limit) {
    hang_ = fmt::format("the command hangs: {} for {:.0f} s; {}",
                        in_oracle_ ? "its own code, called again by the recorder, has not returned"
                                   : "no rank has called its model",
                        silence_limit, advice);
  }
}

std::string AttachedCommand::text_of(const std::string& event) const {
  return has(event) ? events_.at(event) : "";
}

std::optional<std::string> AttachedCommand::failure() const {
  if (has("error")) return text_of("error") + note_on_room(scratch_);
  if (has("done")) return std::nullopt;
  if (exit_code_.value_or(0) == 0) return hang_;
  return fmt::format("the command failed with exit code {}{}{}", exit_code_.value_or(0),
                     has("exception") ? ": " + text_of("exception") : "", note_on_room(scratch_));
}

std::string AttachedCommand::why_no_step(int64_t skip) const {
  if (has("update")) return fmt::format("it ended within the {} updates of --skip", skip);
  if (has("backward")) return "it ran backward, but no torch.optim.Optimizer took a step";
  if (has("torch")) return "it ended without training";
  if (has("python")) return "it never imported PyTorch";
  return fmt::format(
      "no Python of it loaded the recorder, which comes by PYTHONPATH; if it does start one, {}",
      kHowToAttach);
}

}  // namespace twinstep
