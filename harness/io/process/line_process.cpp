#include "harness/io/process/line_process.h"

#include "harness/io/errors.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

namespace twinstep {
namespace {

constexpr size_t kLongestAnswer = size_t{1} << 30;

}  // namespace

LineProcess::LineProcess(std::string name, const std::string& command, double timeout_seconds)
    : LineProcess(std::move(name), command, timeout_seconds, open_socket_pair(timeout_seconds)) {}

LineProcess::LineProcess(std::string name, const std::string& command, double timeout_seconds,
                         SocketPair sockets)
    : name_(std::move(name)),
      timeout_seconds_(timeout_seconds),
      socket_(std::move(sockets.ours)),
      shell_({.name = name_,
              .arguments = {"sh", "-c", command},
              .descriptors = {{STDIN_FILENO, sockets.theirs.get()},
                              {STDOUT_FILENO, sockets.theirs.get()}},
              .on_parent_death = OnParentDeath::kill_group}) {}

size_t LineProcess::bytes_moved(ssize_t bytes) const {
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
  pollfd answer{.fd = socket_.get(), .events = POLLIN};
  const auto milliseconds = static_cast<int>(std::min<double>(1000 * seconds, INT32_MAX));
  if (received_.empty() && poll(&answer, 1, milliseconds) == 0) return std::nullopt;
  return receive_line();
}

void LineProcess::send_line(const Json& request) {
  const std::string line = to_text(request) + "\n";
  for (size_t sent = 0; sent < line.size();) {
    sent += bytes_moved(send(socket_.get(), &line[sent], line.size() - sent, MSG_NOSIGNAL));
  }
}

std::string LineProcess::receive_text() {
  size_t end = received_.find('\n');
  while (end == std::string::npos && received_.size() < kLongestAnswer) {
    std::array<char, 4096> block;
    const size_t searched = received_.size();
    received_.append(block.data(), bytes_moved(recv(socket_.get(), block.data(), block.size(), 0)));
    end = received_.find('\n', searched);
  }
  std::string text = received_.substr(0, end);
  received_.erase(0, text.size() + 1);
  return text;
}

Json LineProcess::receive_line() {
  const std::string text = receive_text();
  try {
    return parse_python_json(text, name_);
  } catch (const InputError&) {
    throw RunError("{} answered \"{:.80}\", which is not JSON; send logs to stderr", name_, text);
  }
}

}  // namespace twinstep
