#include "harness/cli/terminal_observer.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

namespace twinstep {

void show_progress(const std::string& text) {
  winsize size{};
  if (isatty(STDERR_FILENO) == 0 || ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0 ||
      size.ws_col < 2) {
    fmt::print(stderr, "{}\n", text);
  } else {
    fmt::print(stderr, "\r\x1b[K{:.{}}", text, size.ws_col - 1);
  }
}

void clear_progress() {
  if (isatty(STDERR_FILENO) != 0) fmt::print(stderr, "\r\x1b[K");
}

void ProgressLine::update(const std::string& text) {
  if (shown_ && shown_->seconds() < 1) return;
  show_progress(text);
  shown_.emplace();
}

}  // namespace twinstep
