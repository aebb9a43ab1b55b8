#include "harness/workflows/gate/paced_script.h"

#include "harness/io/errors.h"
#include "harness/io/process/shell.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

namespace twinstep {
namespace {

constexpr int kMillisecondsBetweenLooks = 50;

// For reading and writing both, so that neither end waits for the other to open it.
Descriptor open_named_pipe(const Path& path) {
  Descriptor pipe(mkfifo(path.c_str(), S_IRUSR | S_IWUSR) == 0
                      ? open(path.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC)
                      : -1);
  if (pipe.get() < 0) throw RunError("cannot make {}: {}", path.string(), std::strerror(errno));
  return pipe;
}

}  // namespace

PacedScript::PacedScript(std::string name, const std::string& command,
                         const std::vector<int64_t>& data_ranks, const RecordingRequest& request)
    : name_(std::move(name)),
      turns_(open_named_pipe(scratch_.path() / "turns")),
      steps_(open_named_pipe(scratch_.path() / "steps")),
      protection_(protection_for(request, {})),
      command_(in_shell(fmt::format("exec </dev/null >{} 2>&1; {}",
                                    shell_word(scratch_.path() / "output"), command)),
               {{"timed", true}, {"data_ranks", data_ranks}}, scratch_, request.timeout,
               protection_.get()) {}

bool PacedScript::await_start(double patience) {
  std::vector<ScriptStep> none;
  return read_until_held(none, patience);
}

std::vector<ScriptStep> PacedScript::take(int64_t steps, double patience) {
  std::vector<ScriptStep> taken;
  if (ended_) return taken;
  command_.tree().thaw();
  const std::string turn = fmt::format("{}\n", steps);
  if (write(turns_.get(), turn.data(), turn.size()) < 0)
    throw RunError("{}: cannot be given its turn: {}", name_, std::strerror(errno));
  if (!read_until_held(taken, patience))
    throw RunError("{} hangs: {} steps have not ended after {:.0f} s", name_, steps, patience);
  return taken;
}

bool PacedScript::read_until_held(std::vector<ScriptStep>& steps, double patience) {
  Observer silent;
  command_.note_life();
  for (const Stopwatch waiting; waiting.seconds() < patience;) {
    pollfd readable{.fd = steps_.get(), .events = POLLIN};
    const bool goes_on =
        poll(&readable, 1, kMillisecondsBetweenLooks) > 0 || command_.watch(0, silent);
    if (read_lines(steps)) {
      command_.tree().freeze();
      return true;
    }
    if (goes_on) continue;
    if (const auto failure = command_.failure()) {
      throw RunError("{}: {}, after writing:\n{}", name_, *failure,
                     run_shell("tail -c 1000 " + shell_word(scratch_.path() / "output")).output);
    }
    return ended_ = true;
  }
  return false;
}

// True if the script now waits for a turn.
bool PacedScript::read_lines(std::vector<ScriptStep>& steps) {
  std::array<char, 1 << 16> buffer{};
  for (ssize_t count = 0; (count = read(steps_.get(), buffer.data(), buffer.size())) > 0;)
    line_.append(buffer.data(), count);
  for (size_t end = 0; (end = line_.find('\n')) != std::string::npos;) {
    const Json line = Json::parse(line_.substr(0, end));
    line_.erase(0, end + 1);
    command_.note_life();
    if (line.contains("waiting")) return true;
    steps.push_back({.seconds = line.at("seconds"),
                     .documents = line.at("documents"),
                     .resident_bytes = line.at("resident_bytes"),
                     .gpu_bytes = line.at("gpu_bytes"),
                     .ranks = line.at("ranks")});
  }
  return false;
}

}  // namespace twinstep
