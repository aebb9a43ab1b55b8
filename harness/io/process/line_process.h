#pragma once

#include "harness/io/json.h"
#include "harness/io/process/child_process.h"
#include "harness/io/process/descriptor.h"

namespace twinstep {

/// A shell command that answers each line of JSON on its stdin with one on its stdout.
/// The command, and all that it started, is killed with this object or with this process.
class LineProcess {
 public:
  /// `name` begins the messages of its RunErrors. A timeout of 0 is none.
  LineProcess(std::string name, const std::string& command, double timeout_seconds = 0);

  Json exchange(const Json& request);
  /// Nothing if the answer has not begun within that time.
  std::optional<Json> exchange_within(const Json& request, double seconds);
  /// A further line of a long answer, not parsed.
  std::string receive_text();

 private:
  LineProcess(std::string name, const std::string& command, double timeout_seconds,
              SocketPair sockets);

  void send_line(const Json& request);
  Json receive_line();
  /// Takes what `send` or `recv` returned, and throws on a timeout or a closed socket.
  size_t bytes_moved(ssize_t bytes) const;

  std::string name_;
  double timeout_seconds_;
  Descriptor socket_;
  ChildProcess shell_;
  std::string received_;  // read, and not yet returned
};

}  // namespace twinstep
