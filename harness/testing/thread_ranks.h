#pragma once

#include "harness/testing/fixtures.h"
#include "optimized/backend/cuda/cuda.h"
#include "optimized/trainer.h"

namespace twinstep::testing {

/// The optimized trainer with each rank on a thread, over real Gloo. That is quicker to start than
/// processes, and lets a test replace parts.
class ThreadRanks final : public Trainer {
 public:
  using BackendPtr = std::unique_ptr<optimized::Backend>;
  using GroupPtr = std::unique_ptr<optimized::Group>;

  struct Parts {
    std::function<BackendPtr(int rank)> backend;                   // default: the spec's
    std::function<GroupPtr(optimized::Backend&, GroupPtr)> group;  // wraps the real one
  };

  ThreadRanks(const TrainingSpec& spec, const Corpus& corpus, const optimized::Start& start,
              const Parts& parts = {});

  StepSummary step() override;
  StepRecord recorded_step() override;
  TensorMap weights() override;

  /// Runs `body` on all ranks at once, and rethrows the first exception.
  void on_each(const std::function<void(optimized::RankTrainer&, int rank)>& body);

 private:
  struct Rank {
    BackendPtr backend;
    GroupPtr group;
    std::unique_ptr<optimized::RankTrainer> trainer;
  };

  void in_parallel(const std::function<void(int rank)>& body);

  std::vector<Rank> ranks_;
};

/// On the spec's device.
std::unique_ptr<optimized::Backend> backend_for(const TrainingSpec& spec);

#define TWINSTEP_NEEDS_GPU()                                                          \
  if (const auto gpus = twinstep::optimized::find_cuda_devices(); gpus.names.empty()) \
  GTEST_SKIP() << gpus.why_none

optimized::Start start_from(const TensorMap& weights);

/// Trains from random weights under the judge, and returns the failures of the first step that has
/// any. Empty if all pass.
std::string judge_optimized(const TrainingSpec& spec, const Corpus& corpus,
                            const ThreadRanks::Parts& parts = {});

/// Runs `body` with each SIMD target that this machine and build have.
void for_each_simd_target(const std::function<void()>& body);

}  // namespace twinstep::testing
