#include "harness/io/process/child_process.h"

#include "harness/io/errors.h"
#include "harness/io/process/descriptor.h"
#include "harness/io/stopwatch.h"

#define BOOST_POSIX_HAS_VFORK 1  // Linux has it, but Boost's test for it fails with today's glibc
#define BOOST_PROCESS_USE_STD_FS
// Version 1 of Boost.Process is the one that Debian 12 has. Boost 1.86 moved it to a folder.
#if __has_include(<boost/process/v1/child.hpp>)
#include <boost/process/v1/args.hpp>
#include <boost/process/v1/child.hpp>
#include <boost/process/v1/error.hpp>
#include <boost/process/v1/exe.hpp>
#include <boost/process/v1/posix.hpp>
namespace boost_process = boost::process::v1;
#else
#include <boost/process/args.hpp>
#include <boost/process/child.hpp>
#include <boost/process/error.hpp>
#include <boost/process/exe.hpp>
#include <boost/process/posix.hpp>
namespace boost_process = boost::process;
#endif

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <thread>

namespace twinstep {
namespace {

// Runs "$@" beside a subshell that kills the process group once descriptor 3 reaches its end.
// Only the parent holds the other end of that pipe, so the parent's death closes it.
constexpr const char* kGroupKiller =
    R"((read -r _; kill -KILL 0) <&3 >/dev/null 2>&1 & exec "$@" 3<&-)";
constexpr int kGroupKillerInput = 3;

/// What the child does before exec. Only system calls: it still shares the parent's memory.
class BeforeExec : public boost_process::detail::handler {
 public:
  explicit BeforeExec(const ChildSpec& spec) : spec_(spec) {
    // Copies above every target, so that no dup2 overwrites the source of a later one.
    for (const auto& [target, source] : spec.descriptors) {
      const int copy = fcntl(source, F_DUPFD_CLOEXEC, spec.descriptors.rbegin()->first + 1);
      if (copy < 0) throw RunError("cannot start {}: {}", spec.name, std::strerror(errno));
      sources_.emplace(target, copy);
    }
  }

  template <typename Executor>
  void on_exec_setup(Executor& executor) const {
    executor.exe = spec_.program.c_str();  // Boost would run argv[0]
    for (const auto& [target, source] : sources_) dup2(source.get(), target);
    if (spec_.on_parent_death == OnParentDeath::outlive_group) setsid();
    if (spec_.on_parent_death == OnParentDeath::kill_group) setpgid(0, 0);
    if (spec_.on_parent_death == OnParentDeath::kill_child) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() != parent_) _exit(EXIT_FAILURE);  // the parent died before the prctl
    }
    sigset_t blocked;
    sigemptyset(&blocked);
    for (const int signal : spec_.blocked_signals) sigaddset(&blocked, signal);
    sigprocmask(SIG_BLOCK, &blocked, nullptr);
  }

 private:
  const ChildSpec& spec_;
  std::map<int, Descriptor> sources_;
  pid_t parent_ = getpid();
};

ExitStatus exit_status_of(const boost_process::child& child) {
  const int status = child.native_exit_code();
  if (WIFSIGNALED(status)) return {.code = 128 + WTERMSIG(status), .signal = WTERMSIG(status)};
  return {.code = WEXITSTATUS(status)};
}

}  // namespace

struct ChildProcess::State {
  boost_process::child child;
  std::optional<ExitStatus> status;  // once it is reaped, and its pid may be another's
  std::optional<Pipe> group_killer;
};

ChildProcess::ChildProcess(ChildSpec spec) : state_(std::make_unique<State>()) {
  if (spec.on_parent_death == OnParentDeath::kill_group) {
    spec.descriptors[kGroupKillerInput] = state_->group_killer.emplace(open_pipe()).read_end.get();
    spec.arguments.at(0) = std::exchange(spec.program, "/bin/sh");
    spec.arguments.insert(spec.arguments.begin(), {"sh", "-c", kGroupKiller, "sh"});
  }
  const BeforeExec before_exec(spec);
  std::error_code error;
  // A fork would copy the page tables of a process that may hold a large model.
  state_->child = boost_process::child(
      boost_process::exe = spec.arguments.at(0),
      boost_process::args = std::vector(spec.arguments.begin() + 1, spec.arguments.end()),
      boost_process::posix::use_vfork, before_exec, error);
  if (error) throw RunError("cannot start {}: {}", spec.name, error.message());
}

ChildProcess::~ChildProcess() {
  kill();
  wait();
}

int ChildProcess::id() const { return state_->child.id(); }

void ChildProcess::kill() {
  const pid_t pid = state_->child.id();
  if (!state_->status) ::kill(state_->group_killer ? -pid : pid, SIGKILL);
  state_->group_killer.reset();  // reaches the group even if its leader has been reaped
}

ExitStatus ChildProcess::wait() {
  if (state_->status) return *state_->status;
  std::error_code ignored;  // it fails only if there is no child left to wait for
  state_->child.wait(ignored);
  return state_->status.emplace(exit_status_of(state_->child));
}

// Boost's own wait_for installs a handler for SIGCHLD, and is deprecated as unreliable.
std::optional<ExitStatus> ChildProcess::wait_for(double seconds) {
  std::error_code ignored;
  for (const Stopwatch waiting; state_->child.running(ignored);) {
    if (waiting.seconds() >= seconds) return std::nullopt;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return wait();
}

}  // namespace twinstep
