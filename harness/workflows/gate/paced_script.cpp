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

void add_work(const Json& work, bool has_own_data, ScriptWork& sum) {
  const auto flops = [&](const char* key) { return FlopCount(work.at(key).get<int64_t>()) * 2; };
  const auto count = [&](const char* key) {
    return has_own_data ? work.at(key).get<int64_t>() : 0;
  };
  sum += {.needed = flops("needed"),
          .executed = flops("executed"),
          .recomputed = flops("recomputed"),
          .packed = flops("packed"),
          .flattened = flops("flattened"),
          .documents = count("documents"),
          .tokens = count("tokens"),
          .targets = count("targets"),
          .slots = count("slots"),
          .shared_tokens = count("shared_tokens"),
          .uncounted = work.at("uncounted")};
}

ScriptStep step_from(const Json& line) {
  ScriptStep step{.seconds = line.at("seconds"), .ranks = std::ssize(line.at("ranks"))};
  std::vector<NamedSeconds> phases;
  std::vector<NamedSeconds> modules;
  for (const Json& rank : line.at("ranks")) {
    const bool has_own_data = rank.at("has_own_data");
    if (has_own_data) step.tokens += rank.at("tokens").get<int64_t>();
    step.resident_bytes = std::max<int64_t>(step.resident_bytes, rank.at("resident_bytes"));
    step.gpu_bytes = std::max<int64_t>(step.gpu_bytes, rank.at("gpu_bytes"));
    phases.push_back(rank.at("phases"));
    modules.push_back(rank.at("modules"));
    if (!rank.at("work").is_null()) add_work(rank.at("work"), has_own_data, step.work);
  }
  step.phases = mean_of(phases);
  step.modules = mean_of(modules);
  return step;
}

}  // namespace

ScriptFigures figures_of(std::span<const ScriptStep> steps) {
  ScriptFigures figures;
  std::vector<NamedSeconds> phases;
  double seconds = 0;
  double tokens = 0;
  for (const ScriptStep& step : steps) {
    seconds += step.seconds;
    tokens += static_cast<double>(step.tokens);
    phases.push_back(step.phases);
    figures.ranks = step.ranks;
    figures.peak_resident_bytes = std::max(figures.peak_resident_bytes, step.resident_bytes);
    if (step.gpu_bytes > 0)
      figures.peak_gpu_bytes = std::max(figures.peak_gpu_bytes.value_or(0), step.gpu_bytes);
  }
  figures.step_seconds = seconds / static_cast<double>(steps.size());
  if (tokens > 0) figures.tokens_per_second = tokens / seconds;
  figures.phase_seconds = mean_of(phases);
  return figures;
}

PacedScript::PacedScript(std::string name, const std::string& command,
                         const std::vector<int64_t>& data_ranks, const RecordingRequest& request,
                         Measure measure)
    : name_(std::move(name)),
      turns_(open_named_pipe(scratch_.path() / "turns")),
      steps_(open_named_pipe(scratch_.path() / "steps")),
      protection_(protection_for(request, {})),
      command_(in_shell(fmt::format("exec </dev/null >{} 2>&1; {}",
                                    shell_word(scratch_.path() / "output"), command)),
               {{"timed", name_of(measure)}, {"data_ranks", data_ranks}}, scratch_, request.timeout,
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
    if (line.contains("tested")) {
      description_ = line;
    } else {
      steps.push_back(step_from(line));
    }
  }
  return false;
}

}  // namespace twinstep
