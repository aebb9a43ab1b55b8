#include "harness/testing/thread_ranks.h"

#include "harness/judge/judge.h"
#include "optimized/backend/emulated/emulated_backend.h"
#include "optimized/collectives/c10d_group.h"

#include <hwy/targets.h>
#include <omp.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <ATen/Parallel.h>

#include <future>

namespace twinstep::testing {

using optimized::RankTrainer;

ThreadRanks::ThreadRanks(const TrainingSpec& spec, const Corpus& corpus,
                         const optimized::Start& start, const Parts& parts)
    : ranks_(spec.zero.ranks) {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  in_parallel([&](int index) {
    Rank& rank = ranks_[index];
    rank.backend = parts.backend ? parts.backend(index) : backend_for(spec);
    if (spec.zero.ranks == 1) {
      rank.group = std::make_unique<optimized::SoloGroup>(*rank.backend);
    } else {
      rank.group = make_c10d_group(*rank.backend,
                                   optimized::connect_gloo({.store = store,
                                                            .rank = index,
                                                            .size = spec.zero.ranks,
                                                            .timeout = std::chrono::seconds(60)}));
    }
    if (parts.group) rank.group = parts.group(*rank.backend, std::move(rank.group));
    rank.trainer = std::make_unique<RankTrainer>(spec, corpus, start, *rank.backend, *rank.group);
  });
}

void ThreadRanks::in_parallel(const std::function<void(int)>& body) {
  if (ranks_.size() == 1) {
    body(0);
    return;
  }
  std::vector<std::future<void>> threads;
  threads.reserve(ranks_.size());
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    threads.push_back(std::async(std::launch::async, [&body, rank] {
      at::internal::lazy_init_num_threads();
      omp_set_num_threads(1);  // for this thread alone
      body(rank);
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
}

void ThreadRanks::on_each(const std::function<void(RankTrainer&, int)>& body) {
  in_parallel([&](int rank) { body(*ranks_[rank].trainer, rank); });
}

StepSummary ThreadRanks::step() {
  std::vector<StepSummary> summaries(ranks_.size());
  on_each([&](RankTrainer& trainer, int rank) { summaries[rank] = trainer.step(); });
  return summaries[0];
}

StepRecord ThreadRanks::recorded_step() {
  std::vector<StepRecord> records(ranks_.size());
  on_each([&](RankTrainer& trainer, int rank) { records[rank] = trainer.recorded_step(); });
  StepRecord& all = records[0];
  for (size_t rank = 1; rank < records.size(); ++rank) {
    std::ranges::copy(records[rank].documents, std::back_inserter(all.documents));
    std::ranges::copy(records[rank].rows, std::back_inserter(all.rows));
    all.working_weights.push_back(records[rank].working_weights[0]);
  }
  return all;
}

TensorMap ThreadRanks::weights() {
  std::vector<TensorMap> weights(ranks_.size());
  on_each([&](RankTrainer& trainer, int rank) { weights[rank] = trainer.weights(); });
  return weights[0];
}

std::unique_ptr<optimized::Backend> backend_for(const TrainingSpec& spec) {
  if (spec.device == Device::cuda) return optimized::make_cuda_backend(0, spec);
  if (spec.device == Device::emulated) return std::make_unique<optimized::EmulatedBackend>(spec);
  return std::make_unique<optimized::CpuBackend>(spec);
}

optimized::Start start_from(const TensorMap& weights) {
  return {.state = {.weights = [weights](const Parameter& each) { return weights.at(each.name); }}};
}

std::string judge_optimized(const TrainingSpec& spec, const Corpus& corpus,
                            const ThreadRanks::Parts& parts) {
  const TensorMap weights = random_weights(spec.model, spec.seed);
  ThreadRanks trainer(spec, corpus, start_from(weights), parts);
  Judge judge(Script{spec, &corpus, weights});
  for (int64_t step = 1; step <= spec.steps; ++step) {
    const std::string failed = failures(judge.judge(trainer.recorded_step()));
    if (!failed.empty()) return fmt::format("step {}:\n{}", step, failed);
  }
  return "";
}

void for_each_simd_target(const std::function<void()>& body) {
  const std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();
  ASSERT_THAT(targets, Not(IsEmpty()));
  for (const int64_t target : targets) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    body();
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace twinstep::testing
