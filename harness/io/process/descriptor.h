#pragma once

#include <optional>
#include <string>
#include <utility>

namespace twinstep {

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  /// -1 if it holds none.
  int get() const { return number_; }

 private:
  int number_ = -1;
};

/// Two connected sockets. A child inherits neither, unless it is started with it.
struct SocketPair {
  Descriptor ours;
  Descriptor theirs;
};

/// Reading and writing on `ours` fail with EAGAIN after `timeout_seconds`, unless that is 0.
/// Throws RunError.
SocketPair open_socket_pair(double timeout_seconds = 0);

/// For short messages on such a socket. A line to a process that has gone is dropped.
void send_line(const Descriptor& socket, const std::string& line);
/// Nothing if the other end closes first.
std::optional<std::string> receive_line(const Descriptor& socket);

/// For a child's output: unlike a socket, a pipe can be opened again as /dev/stdout.
struct Pipe {
  Descriptor read_end;
  Descriptor write_end;
};

/// Throws RunError.
Pipe open_pipe();

}  // namespace twinstep
