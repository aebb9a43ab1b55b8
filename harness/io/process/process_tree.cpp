#include "harness/io/process/process_tree.h"

#include "harness/io/process/places.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <sstream>

namespace twinstep {
namespace {

constexpr int kLifeline = 3;
constexpr int kScratchHold = 4;
constexpr int kPollMilliseconds = 20;

// The fields of /proc/PID/stat from the state on. The name before them may hold anything.
std::istringstream status_of(const Path& folder) {
  std::string stat;
  std::getline(std::ifstream(folder / "stat"), stat, '\0');
  return std::istringstream(stat.substr(stat.rfind(')') + 1));
}

std::multimap<pid_t, pid_t> children_by_parent() {
  std::multimap<pid_t, pid_t> children;
  for (const Path& folder : std::filesystem::directory_iterator("/proc")) {
    pid_t pid = 0;
    pid_t parent = 0;
    char state = 0;
    if ((std::istringstream(folder.filename()) >> pid) && (status_of(folder) >> state >> parent))
      children.emplace(parent, pid);
  }
  return children;
}

std::vector<pid_t> own_children() {
  std::vector<pid_t> children;
  for (const auto& [parent, child] : children_by_parent()) {
    if (parent == getpid()) children.push_back(child);
  }
  return children;
}

// A child's id cannot pass to another process before we have waited for it. Its own children then
// become ours.
void end_descendants() {
  for (auto children = own_children(); !children.empty(); children = own_children()) {
    for (const pid_t child : children) kill(child, SIGKILL);
    for (const pid_t child : children) waitpid(child, nullptr, 0);
  }
}

}  // namespace

ProcessTree::ProcessTree(const std::vector<std::string>& command,
                         const std::vector<std::string>& environment,
                         const TemporaryFolder& scratch) {
  Pipe lifeline = open_pipe();
  std::vector<std::string> arguments{"twinstep", std::string(kSupervisorCommand)};
  arguments.insert(arguments.end(), environment.begin(), environment.end());
  // Through a shell, since `env` would take a program with = in its path for a variable.
  arguments.insert(arguments.end(), {"/bin/sh", "-c", R"(exec "$@")", "twinstep"});
  arguments.insert(arguments.end(), command.begin(), command.end());
  supervisor_.emplace(ChildSpec{.name = "the command",
                                .program = own_program(),
                                .arguments = std::move(arguments),
                                .descriptors = {{STDOUT_FILENO, STDERR_FILENO},
                                                {kLifeline, lifeline.read_end.get()},
                                                {kScratchHold, scratch.hold()}},
                                .on_parent_death = OnParentDeath::keep_running});
  lifeline_ = std::move(lifeline.write_end);
}

ProcessTree::~ProcessTree() {
  lifeline_ = {};
  if (supervisor_) supervisor_->wait();
}

std::optional<int> ProcessTree::wait_for(double seconds) {
  const auto status = supervisor_ ? supervisor_->wait_for(seconds) : std::nullopt;
  return status ? std::optional(status->code) : std::nullopt;
}

std::vector<int> ProcessTree::members() const {
  const auto children = children_by_parent();
  std::vector<pid_t> found{supervisor_ ? supervisor_->id() : 0};
  for (size_t i = 0; i < found.size() && supervisor_; ++i) {
    const auto [begin, end] = children.equal_range(found[i]);
    for (auto each = begin; each != end; ++each) found.push_back(each->second);
  }
  found.erase(found.begin());
  return found;
}

ProcessTree::Usage ProcessTree::usage() const {
  constexpr int kFieldsBeforeTimes = 11;
  constexpr int kTimes = 4;  // user and system, its own and its reaped children's
  Usage usage;
  for (const pid_t pid : members()) {
    const Path folder = Path("/proc") / std::to_string(pid);
    std::istringstream status = status_of(folder);
    std::string word;
    for (int i = 0; i < kFieldsBeforeTimes; ++i) status >> word;
    double number = 0;
    for (int i = 0; i < kTimes && status >> number; ++i)
      usage.processor_seconds += number / static_cast<double>(sysconf(_SC_CLK_TCK));
    std::ifstream io(folder / "io");
    for (int i = 0; i < 2 && io >> word >> number; ++i) usage.bytes_moved += number;
  }
  return usage;
}

void ProcessTree::freeze() {
  frozen_ = members();
  for (const pid_t pid : frozen_) kill(pid, SIGSTOP);
}

void ProcessTree::thaw() {
  for (const pid_t pid : std::exchange(frozen_, {})) kill(pid, SIGCONT);
}

int supervise(std::vector<std::string> arguments) {
  // In a session of its own, so that Ctrl-C cannot end it before it has ended the others, and so
  // that the command gets no signal on which it might save a model that was only a test.
  setsid();
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  for (const int descriptor : {kLifeline, kScratchHold}) fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  arguments.insert(arguments.begin(), "env");
  ChildProcess command({.name = "the command", .program = "/usr/bin/env", .arguments = arguments});
  pollfd lifeline{.fd = kLifeline, .events = POLLIN};
  while (!command.wait_for(0) && poll(&lifeline, 1, kPollMilliseconds) <= 0) {
  }
  command.kill();
  const int code = command.wait().code;
  end_descendants();
  return code;
}

}  // namespace twinstep
