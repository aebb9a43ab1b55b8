#pragma once

#include "harness/ranks/rank_server.h"
#include "harness/ranks/watchdog.h"

namespace twinstep {

/// Ranks that a launcher such as torchrun has started, each as this same program. Rank 0 runs the
/// command and takes part itself; the others follow what it sends.
class LaunchedRanks final : public Ranks {
 public:
  /// Joins the other ranks. Null unless RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT are all set.
  static std::unique_ptr<LaunchedRanks> from_environment(Watchdog::GiveUp give_up);

  LaunchedRanks(const Placement& placement, Watchdog::GiveUp give_up);
  ~LaunchedRanks() override;

  int size() const override { return size_; }
  bool leads() const { return rank_ == 0; }

  std::vector<Message> call(const Message& command) override;
  /// On rank 0: tells the others to exit with this code.
  void dismiss(int exit_code);

  /// On the other ranks: serves until dismissed, and returns the exit code.
  int follow();

 private:
  Message serve(const Message& command);

  int rank_;
  int size_;
  bool broken_ = false;
  c10::intrusive_ptr<c10d::Backend> control_;
  RankServer server_;
  Watchdog watchdog_;
};

}  // namespace twinstep
