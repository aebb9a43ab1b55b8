#pragma once

#include "harness/io/json.h"

#include <sys/types.h>

namespace twinstep {

/// A shell command that answers each line of JSON on its stdin with one on its stdout.
class LineProcess {
 public:
  /// `name` begins the messages of its RunErrors. A timeout of 0 is none.
  LineProcess(std::string name, const std::string& command, double timeout_seconds = 0);
  LineProcess(const LineProcess&) = delete;
  LineProcess& operator=(const LineProcess&) = delete;
  /// Kills the command, and all that it started. So does the death of this process.
  ~LineProcess();

  Json exchange(const Json& request);
  /// Nothing if the answer has not begun within that time.
  std::optional<Json> exchange_within(const Json& request, double seconds);

 private:
  void send_line(const Json& request);
  Json receive_line();
  size_t moved(ssize_t bytes) const;

  std::string name_;
  double timeout_seconds_;
  pid_t pid_ = 0;
  int socket_ = -1;
  int lifeline_ = -1;
  std::string received_;
};

}  // namespace twinstep
