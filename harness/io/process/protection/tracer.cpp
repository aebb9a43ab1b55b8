#include "harness/io/process/protection/tracer.h"

#include "harness/io/process/protection/confinement.h"

#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <system_error>

namespace twinstep {
namespace {

constexpr long kTraceOptions = PTRACE_O_EXITKILL | PTRACE_O_TRACESECCOMP | PTRACE_O_TRACESYSGOOD |
                               PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACECLONE |
                               PTRACE_O_TRACEEXEC;
constexpr int kEndOfCall = SIGTRAP | 0x80;
constexpr int kCannotExecute = 127;

// In the child. It says what went wrong, if anything, and runs the program once it is traced.
[[noreturn]] void confine_and_execute(const View& view, std::vector<std::string>& arguments,
                                      const Descriptor& tracer) {
  std::string failure;
  try {
    allow_writes_only_in(view.writable());
    stop_at_calls_on_files();
  } catch (const std::system_error& error) {
    failure = error.what();
  }
  send_line(tracer, failure);
  if (receive_line(tracer)) {
    std::vector<char*> words(arguments.size() + 1);
    for (size_t i = 0; i < arguments.size(); ++i) words[i] = arguments[i].data();
    execv(words[0], words.data());
  }
  _exit(kCannotExecute);
}

}  // namespace

Tracer::Tracer(const ProtectionSpec& spec, std::vector<std::string> arguments) : view_(spec) {
  SocketPair channel = open_socket_pair();
  program_ = fork();
  if (program_ < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (program_ == 0) {
    channel.ours = {};
    confine_and_execute(view_, arguments, channel.theirs);
  }
  channel.theirs = {};
  const std::string failure = receive_line(channel.ours).value_or("seccomp is forbidden");
  if (!failure.empty()) throw std::runtime_error(failure);
  if (ptrace(PTRACE_SEIZE, program_, nullptr, kTraceOptions) != 0)
    throw std::system_error(errno, std::generic_category(), "ptrace");
  umask(0);  // copies get their originals' permissions
  send_line(channel.ours, "");
}

int Tracer::run() {
  for (;;) {
    int status = 0;
    const pid_t thread = waitpid(-1, &status, __WALL);
    if (thread < 0) {
      if (errno != EINTR) return 128 + SIGKILL;  // the supervisor has ended them all
    } else if (WIFSTOPPED(status)) {
      on_stop(thread, status);
    } else if (thread == program_) {
      return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
    } else {
      redirected_.erase(thread);
    }
  }
}

// A thread may be killed at any time. Requests then fail, and its end is reported next.
void Tracer::on_stop(pid_t thread, int status) {
  const int event = status >> 16;
  const int signal = WSTOPSIG(status);
  auto request = PTRACE_CONT;
  long delivered = 0;
  if (event == PTRACE_EVENT_SECCOMP) {
    try {
      if (StoppedCall call(thread); call.redirect(view_)) {
        redirected_.insert_or_assign(thread, call);
        request = PTRACE_SYSCALL;
      }
    } catch (const std::system_error&) {
      return;
    }
  } else if (signal == kEndOfCall) {
    if (const auto call = redirected_.extract(thread)) call.mapped().restore();
  } else if (event == PTRACE_EVENT_STOP && signal != SIGTRAP) {
    request = PTRACE_LISTEN;  // it stays stopped until SIGCONT
  } else if (event == 0) {
    delivered = signal;
  }
  ptrace(request, thread, nullptr, delivered);
}

}  // namespace twinstep
