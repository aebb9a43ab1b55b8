#pragma once

#include "harness/input/data/dataset.h"
#include "harness/input/scenario/scenario.h"
#include "harness/ranks/message.h"
#include "harness/ranks/step_watch.h"
#include "optimized/checkpoint/checkpoint.h"
#include "optimized/collectives/c10d_group.h"

namespace twinstep {

/// Where a rank stands among the others.
struct Placement {
  optimized::Rendezvous rendezvous;
  int local_rank = 0;  // among the ranks of this machine
  int local_size = 1;
};

/// One rank: assembles the optimized trainer and carries out the commands that `Cluster` sends.
class RankServer {
 public:
  explicit RankServer(Placement placement);
  ~RankServer();

  /// Never throws: an exception becomes an error reply.
  Message handle(const Message& command);
  /// For another thread to send while `handle` runs.
  Message heartbeat() const;

 private:
  Message start(const Json& command);
  Message step();
  Message recorded_step(bool tapped);
  Message profiled_step();
  Message save(const Json& command, const optimized::OnFile& on_file);
  Message describe() const;

  /// Waits for the work queued on the device.
  void settle();
  void choose_device();
  std::unique_ptr<optimized::Group> join_group(bool nccl);
  bool every_rank_has_a_gpu(size_t gpus) const;

  Placement placement_;
  std::map<bool, c10::intrusive_ptr<c10d::Backend>> peers_;  // by whether it is NCCL
  StepWatch watch_;
  Json resolved_;  // the last scenario, whose data set is open
  Scenario scenario_;
  std::string device_name_;
  std::unique_ptr<Dataset> dataset_;
  std::unique_ptr<optimized::Backend> backend_;
  std::unique_ptr<optimized::Group> group_;
  std::unique_ptr<optimized::RankTrainer> trainer_;
};

}  // namespace twinstep
