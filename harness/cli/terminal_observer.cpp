#include "harness/cli/terminal_observer.h"

#include "harness/cli/streams.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

namespace twinstep {

void TerminalObserver::progress(const std::string& text) {
  winsize size{};
  if (isatty(STDERR_FILENO) == 0 || ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0 ||
      size.ws_col < 2) {
    print_error("{}\n", text);
  } else {
    print_error("\r\x1b[K{:.{}}", text, size.ws_col - 1);
  }
}

void TerminalObserver::milestone(const std::string& text) {
  end_progress();
  print_error("twinstep: {}\n", text);
}

void TerminalObserver::end_progress() {
  if (isatty(STDERR_FILENO) != 0) print_error("\r\x1b[K");
}

void TerminalObserver::notice(const std::string& text) {
  end_progress();
  print_error("note: {}\n", text);
}

}  // namespace twinstep
