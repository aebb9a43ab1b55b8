#pragma once

#include "harness/ranks/message.h"

#include <sys/types.h>

#include <memory>
#include <optional>

namespace twinstep {

/// Ranks as child processes of this one. They meet through a file in memory and talk over loopback.
/// None outlives this object, or this process.
class ChildRanks final : public Ranks {
 public:
  /// The first argument of the program when it is started as such a child.
  static constexpr const char* kChildCommand = "--as-rank";

  /// A rank that shows no sign of life for `stall_seconds` of a call has stalled.
  ChildRanks(int size, double stall_seconds);
  ChildRanks(const ChildRanks&) = delete;
  ChildRanks& operator=(const ChildRanks&) = delete;
  ~ChildRanks() override;

  int size() const override { return static_cast<int>(children_.size()); }
  std::vector<Message> call(const Message& command) override;

  /// False once a call has failed.
  bool alive() const { return children_.front().pid != 0; }

  /// With SIGKILL. The next call finds out.
  void kill(int rank);

 private:
  struct Child {
    pid_t pid = 0;  // 0 once it has been reaped
    std::unique_ptr<SocketWire> wire;
    bool heard_from = false;
    // Of the current call.
    std::optional<Message> reply;
    std::string failure;
    double silent_seconds = 0;

    bool pending() const { return !reply && failure.empty(); }
  };

  void listen();
  void describe_loss(Child& child, const WireClosed& error);
  [[noreturn]] void blame() const;
  void kill_all();

  std::vector<Child> children_;
  double stall_seconds_;
};

/// The child's main function; `arguments` follow kChildCommand.
int serve_as_child(const std::vector<std::string>& arguments);

}  // namespace twinstep
