#include "harness/io/process/supervisor.h"

#include "harness/io/process/child_process.h"
#include "harness/io/process/proc_files.h"
#include "harness/io/process/protection/tracer.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <mutex>
#include <thread>

namespace twinstep {
namespace {

constexpr const char* kEnv = "/usr/bin/env";

// The children of a child that dies become ours, so this reaches them all.
[[noreturn]] void end_descendants_and_exit(int code) {
  static std::mutex first_to_end;
  first_to_end.lock();
  for (auto children = children_of(getpid()); !children.empty(); children = children_of(getpid())) {
    for (const pid_t child : children) kill(child, SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    while (waitpid(-1, nullptr, WNOHANG | __WALL) > 0) {
    }
  }
  _exit(code);
}

// On a thread, since the tracer may be copying a large file when the socket closes.
void report_start_and_watch(const Descriptor& lifeline) {
  send_line(lifeline, "");
  std::thread([&lifeline] {
    receive_line(lifeline);
    end_descendants_and_exit(128 + SIGKILL);
  }).detach();
}

}  // namespace

// [LAYER_ON_DISK LAYER_IN_MEMORY WRITABLE...] -- /usr/bin/env ...
std::vector<std::string> supervisor_arguments(const ProtectionSpec* protection,
                                              const std::vector<std::string>& of_env) {
  std::vector<std::string> words;
  if (protection != nullptr) {
    words = {protection->layer_on_disk, protection->layer_in_memory};
    words.insert(words.end(), protection->writable.begin(), protection->writable.end());
  }
  words.insert(words.end(), {"--", kEnv});
  words.insert(words.end(), of_env.begin(), of_env.end());
  return words;
}

void supervise(const std::vector<std::string>& arguments) {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  for (int descriptor = kLifeline; descriptor <= kLastHold; ++descriptor)
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  const Descriptor lifeline(kLifeline);
  const auto dashes = std::ranges::find(arguments, "--");
  const std::vector<std::string> command(dashes + 1, arguments.end());
  if (dashes == arguments.begin()) {
    ChildProcess child({.name = "the command", .program = kEnv, .arguments = command});
    report_start_and_watch(lifeline);
    end_descendants_and_exit(child.wait().code);
  }
  try {
    Tracer tracer({.layer_on_disk = arguments.at(0),
                   .layer_in_memory = arguments.at(1),
                   .writable = {arguments.begin() + 2, dashes}},
                  command);
    report_start_and_watch(lifeline);
    end_descendants_and_exit(tracer.run());
  } catch (const std::exception& error) {
    send_line(lifeline, error.what());
    end_descendants_and_exit(EXIT_FAILURE);
  }
}

}  // namespace twinstep
