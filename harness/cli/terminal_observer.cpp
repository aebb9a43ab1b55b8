#include "harness/cli/terminal_observer.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

namespace twinstep {

void TerminalObserver::progress(const std::string& text) {
  winsize size{};
  if (isatty(STDERR_FILENO) == 0 || ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0 ||
      size.ws_col < 2) {
    fmt::print(stderr, "{}\n", text);
  } else {
    fmt::print(stderr, "\r\x1b[K{:.{}}", text, size.ws_col - 1);
  }
}

void TerminalObserver::milestone(const std::string& text) {
  end_progress();
  fmt::print(stderr, "twinstep: {}\n", text);
}

void TerminalObserver::end_progress() {
  if (isatty(STDERR_FILENO) != 0) fmt::print(stderr, "\r\x1b[K");
}

void TerminalObserver::notice(const std::string& text) {
  end_progress();
  fmt::print(stderr, "note: {}\n", text);
}

}  // namespace twinstep
