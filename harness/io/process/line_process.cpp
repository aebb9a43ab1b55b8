#include "harness/io/process/line_process.h"

#include "harness/io/errors.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

namespace twinstep {
namespace {

constexpr size_t kLongestAnswer = size_t{1} << 30;

// Runs $1 beside a watcher that kills the whole process group when descriptor 3 closes, as it does
// however this process ends.
constexpr const char* kWatched =
    R"((read -r _; kill -KILL 0) <&3 >/dev/null 2>&1 & exec sh -c "$1" 3<&-)";
constexpr int kLifeline = 3;

// In a process group of its own, with `socket` as stdin and stdout. Returns 0 or an errno.
int spawn_shell(std::string command, int socket, int lifeline, pid_t& pid) {
  std::array<std::string, 3> words{"sh", "-c", kWatched};
  const std::array<char*, 6> argv{words[0].data(), words[1].data(), words[2].data(),
                                  words[0].data(), command.data(),  nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, socket, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, socket, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, lifeline, kLifeline);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error = posix_spawn(&pid, "/bin/sh", &actions, &attributes, argv.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

}  // namespace

LineProcess::LineProcess(std::string name, const std::string& command, double timeout_seconds)
    : name_(std::move(name)), timeout_seconds_(timeout_seconds) {
  std::array<int, 2> ends{-1, -1};
  std::array<int, 2> lifeline{-1, -1};
  const bool opened = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0 &&
                      pipe2(lifeline.data(), O_CLOEXEC) == 0;
  const int error = opened ? spawn_shell(command, ends[1], lifeline[0], pid_) : errno;
  close(ends[1]);
  close(lifeline[0]);
  if (error != 0) {
    close(ends[0]);
    close(lifeline[1]);
    throw RunError("cannot start {}: {}", name_, std::strerror(error));
  }
  socket_ = ends[0];
  lifeline_ = lifeline[1];
  const timeval timeout{.tv_sec = std::lround(timeout_seconds)};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(socket_, SOL_SOCKET, option, &timeout, sizeof timeout);
  }
}

LineProcess::~LineProcess() {
  close(socket_);
  close(lifeline_);
  kill(-pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

size_t LineProcess::moved(ssize_t bytes) const {
  if (bytes > 0 || (bytes < 0 && errno == EINTR)) return std::max<ssize_t>(bytes, 0);
  if (bytes < 0 && errno == EAGAIN) {
    throw RunError("{} gave no answer within zero.timeout_seconds, which is {}", name_,
                   timeout_seconds_);
  }
  throw RunError("{} ended without an answer; see its messages above", name_);
}

Json LineProcess::exchange(const Json& request) {
  send_line(request);
  return receive_line();
}

std::optional<Json> LineProcess::exchange_within(const Json& request, double seconds) {
  send_line(request);
  pollfd answer{.fd = socket_, .events = POLLIN};
  const auto milliseconds = static_cast<int>(std::min<double>(1000 * seconds, INT32_MAX));
  if (received_.empty() && poll(&answer, 1, milliseconds) == 0) return std::nullopt;
  return receive_line();
}

void LineProcess::send_line(const Json& request) {
  const std::string line = to_text(request) + "\n";
  for (size_t sent = 0; sent < line.size();) {
    sent += moved(send(socket_, &line[sent], line.size() - sent, MSG_NOSIGNAL));
  }
}

Json LineProcess::receive_line() {
  size_t end = received_.find('\n');
  while (end == std::string::npos && received_.size() < kLongestAnswer) {
    std::array<char, 4096> block;
    const size_t searched = received_.size();
    received_.append(block.data(), moved(recv(socket_, block.data(), block.size(), 0)));
    end = received_.find('\n', searched);
  }
  const std::string text = received_.substr(0, end);
  received_.erase(0, text.size() + 1);
  try {
    return parse_python_json(text, name_);
  } catch (const InputError&) {
    throw RunError("{} answered \"{:.80}\", which is not JSON; send logs to stderr", name_, text);
  }
}

}  // namespace twinstep
