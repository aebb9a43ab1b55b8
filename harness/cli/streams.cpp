#include "harness/cli/streams.h"

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <iostream>

namespace twinstep {

void guard_standard_streams() {
  // The next file would take a closed one's number, and what is printed with it. Writes to this
  // one still fail.
  for (const int descriptor : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(descriptor, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
  std::signal(SIGPIPE, [](int) {});  // not SIG_IGN, which users' commands would inherit
  std::signal(SIGXFSZ, SIG_IGN);     // a file size limit becomes a write error, as a full disk is
}

bool flush_stdout() {
  if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0 && std::cout.flush()) return true;
  print_error("twinstep: the result could not be written to stdout, which is closed or full\n");
  return false;
}

}  // namespace twinstep
