#include "harness/io/process/descriptor.h"

#include "harness/io/errors.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <cstring>

namespace twinstep {

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

SocketPair open_socket_pair(double timeout_seconds) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw RunError("cannot open a socket: {}", std::strerror(errno));
  }
  const timeval timeout{.tv_sec = static_cast<time_t>(std::ceil(timeout_seconds))};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(ends[0], SOL_SOCKET, option, &timeout, sizeof timeout);
  }
  return {.ours = Descriptor(ends[0]), .theirs = Descriptor(ends[1])};
}

void send_line(const Descriptor& socket, const std::string& line) {
  send(socket.get(), (line + '\n').data(), line.size() + 1, MSG_NOSIGNAL);
}

std::optional<std::string> receive_line(const Descriptor& socket) {
  std::string line;
  for (char c = 0; TEMP_FAILURE_RETRY(read(socket.get(), &c, 1)) == 1; line += c) {
    if (c == '\n') return line;
  }
  return std::nullopt;
}

Pipe open_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) {
    throw RunError("cannot open a pipe: {}", std::strerror(errno));
  }
  return {.read_end = Descriptor(ends[0]), .write_end = Descriptor(ends[1])};
}

}  // namespace twinstep
