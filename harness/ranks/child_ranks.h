#pragma once

#include "harness/io/process/child_process.h"
#include "harness/ranks/rank_status.h"

#include <memory>
#include <optional>

namespace twinstep {

/// What child ranks are started with, and cannot change later.
struct ChildRanksSpec {
  int size = 1;
  double stall_seconds = 0;    // the longest silence of a rank during a command
  double timeout_seconds = 0;  // the longest wait in a collective

  friend auto operator<=>(const ChildRanksSpec&, const ChildRanksSpec&) = default;
};

/// Ranks as child processes of this one. They meet through a file in memory and talk over loopback.
/// None outlives this object, or this process.
///
/// A call fails if a rank dies, throws or sends no heartbeat for `stall_seconds`. It also fails if
/// a GPU's step begins no micro-batch for `timeout_seconds + stall_seconds`: a rank that is stuck
/// on its device still sends heartbeats, and no collective times out if all are stuck.
class ChildRanks final : public Ranks {
 public:
  /// The first argument of the program when it is started as such a child. The others are its rank,
  /// the number of ranks, its socket's descriptor and the rendezvous file's.
  static constexpr const char* kChildCommand = "--as-rank";

  explicit ChildRanks(const ChildRanksSpec& spec, const Path& program = "/proc/self/exe");
  ChildRanks(const ChildRanks&) = delete;
  ChildRanks& operator=(const ChildRanks&) = delete;
  /// Tells the ranks to exit, and kills those that have not after a few seconds.
  ~ChildRanks() override;

  const ChildRanksSpec& spec() const { return spec_; }
  int size() const override { return spec_.size; }
  std::vector<Message> call(const Message& command) override;

  /// False once a call has failed.
  bool alive() const { return alive_; }

  /// With SIGKILL. The next call finds out.
  void kill(int rank) { children_.at(rank).process->kill(); }

 private:
  struct Child {
    SocketWire wire;
    std::unique_ptr<ChildProcess> process;
    bool heard_from = false;
    // These start anew with each call.
    double silent_seconds = 0;
    double still_seconds = 0;  // since the heartbeats' count of micro-batches last changed
    Json heartbeat;            // the last one
  };

  void listen();
  void receive_from(int rank);
  void check_limits(int rank);
  void note_loss(int rank, const WireClosed& error);

  ChildRanksSpec spec_;
  std::vector<Child> children_;
  std::vector<RankStatus> statuses_;  // of the current call
  bool alive_ = true;
};

/// The child's main function; `arguments` follow kChildCommand.
[[noreturn]] void serve_as_child(const std::vector<std::string>& arguments);

}  // namespace twinstep
