#pragma once

#include "harness/io/observer.h"

namespace twinstep {

/// Writes to stderr. On a terminal progress is shown in place, and elsewhere as a line each.
class TerminalObserver final : public Observer {
 public:
  void progress(const std::string& text) override;
  void milestone(const std::string& text) override;
  void end_progress() override;
  void notice(const std::string& text) override;
};

}  // namespace twinstep
