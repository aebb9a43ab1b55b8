// The offload pipeline under the worst timing there can be: queued work and collectives run only
// when something waits for them. With all its waits the trainer must end as it does on real
// threads. Then each wait in the source is dropped in turn, and each time the result must change.

#include "harness/io/sha256.h"
#include "harness/testing/thread_ranks.h"
#include "optimized/backend/cpu/cpu_backend.h"

#include <mutex>

namespace twinstep::optimized {
namespace {

using namespace twinstep::testing;

/// The waits that were reached, and the one to drop.
class Waits {
 public:
  explicit Waits(bool early_copies = false, std::string dropped = "")
      : early_copies(early_copies), dropped_(std::move(dropped)) {}

  bool honours(WaitSite site) {
    const std::string name =
        fmt::format("{}:{}", Path(site.file_name()).filename().string(), site.line());
    if (name.starts_with("ordering_test")) return true;
    const std::scoped_lock lock(mutex_);
    seen_.insert(name);
    return name != dropped_;
  }
  const std::set<std::string>& seen() const { return seen_; }

  const bool early_copies;

 private:
  std::string dropped_;
  std::mutex mutex_;
  std::set<std::string> seen_;
};

struct LazyEvent final : Event {
  LazyEvent(Waits& waits, std::function<void()> catch_up)
      : waits(waits), catch_up(std::move(catch_up)) {}
  void synchronize(WaitSite site) override {
    if (waits.honours(site)) catch_up();
  }

  Waits& waits;
  std::function<void()> catch_up;
};

/// With `early_copies` it is lazy only once it has been given an addition. That is the worst timing
/// for a buffer that is written again while it is still to be read.
class LazyQueue final : public LateQueue {
 public:
  explicit LazyQueue(Waits& waits) : waits_(waits), early_(waits.early_copies) {}

  void run(std::function<void()> task) override {
    early_ ? task() : LateQueue::run(std::move(task));
  }
  void add(const at::Tensor& sum, const at::Tensor& terms) override {
    early_ = false;
    LateQueue::add(sum, terms);
  }
  EventPtr record() override {
    return std::make_shared<LazyEvent>(waits_,
                                       [done = LateQueue::record()] { done->synchronize(); });
  }

 private:
  Waits& waits_;
  bool early_;
};

class LazyBackend final : public CpuBackend {
 public:
  explicit LazyBackend(Waits& waits) : waits_(waits) {}

  // Stale memory could happen to hold the right values.
  at::Tensor allocate(int64_t size, at::ScalarType dtype, Place place) override {
    return CpuBackend::allocate(size, dtype, place).fill_(1);
  }
  at::Tensor borrow(int64_t size, at::ScalarType dtype) override {
    return CpuBackend::borrow(size, dtype).fill_(1);
  }
  std::unique_ptr<HostQueue> make_host_queue() override {
    return std::make_unique<LazyQueue>(waits_);
  }

 private:
  Waits& waits_;
};

/// Its collectives are lazy.
class LazyGroup final : public Group {
 public:
  LazyGroup(Backend& backend, std::unique_ptr<Group> real, Waits& waits)
      : Group(backend, real->rank(), real->size()), real_(std::move(real)), waits_(waits) {}

  std::string transport() const override { return "lazy"; }
  EventPtr all_reduce(const at::Tensor& buffer) override {
    return start(&Group::all_reduce, buffer);
  }
  EventPtr reduce_scatter(const at::Tensor& buffer) override {
    return start(&Group::reduce_scatter, buffer, /*own_piece_only=*/true);
  }
  EventPtr all_gather(const at::Tensor& buffer) override {
    return start(&Group::all_gather, buffer);
  }

 private:
  // The ranks exchange a copy at once, so that they stay in step whichever wait is dropped. The
  // result reaches the buffer only when it is waited for.
  EventPtr start(EventPtr (Group::*collective)(const at::Tensor&), const at::Tensor& buffer,
                 bool own_piece_only = false) {
    const at::Tensor result = buffer.clone();
    (*real_.*collective)(result)->synchronize();
    if (own_piece_only) {
      const at::Tensor own = result.view({size(), -1})[rank()].clone();
      result.fill_(NAN).view({size(), -1})[rank()].copy_(own);
    }
    return std::make_shared<LazyEvent>(waits_, [buffer, result, arrived = false]() mutable {
      if (!std::exchange(arrived, true)) buffer.copy_(result);
    });
  }

  std::unique_ptr<Group> real_;
  Waits& waits_;
};

ThreadRanks::Parts lazy_parts(Waits& waits) {
  return {[&](int) { return std::make_unique<LazyBackend>(waits); },
          [&](Backend& backend, std::unique_ptr<Group> real) {
            return device_only(backend,
                               std::make_unique<LazyGroup>(backend, std::move(real), waits));
          }};
}

std::string last_weights(const ZeroSpec& zero, const ThreadRanks::Parts& parts) {
  TrainingSpec spec = small_training("llama", Precision::bf16);
  spec.steps = 2;
  spec.zero = zero;
  const DocumentList corpus(random_documents(14, 30, spec.model.vocab_size));
  ThreadRanks ranks(spec, corpus, start_from(random_weights(spec.model)), parts);
  for (int64_t step = 0; step < spec.steps; ++step) ranks.step();
  return sha256_of(ranks.weights());
}

// The calls of wait() and synchronize() in this folder's sources and in Group's, as "file:line".
std::set<std::string> waits_in_source() {
  const Path optimized = Path(TWINSTEP_SOURCE_DIR) / "optimized";
  std::vector<Path> files(std::filesystem::directory_iterator(optimized / "zero"), {});
  files.push_back(optimized / "collectives/group.cpp");
  std::set<std::string> sites;
  for (const Path& file : files) {
    const std::string name = file.filename();
    if (name.ends_with("_test.cpp") || name.ends_with("_bench.cpp")) continue;
    std::ifstream source(file);
    int number = 1;
    for (std::string line; std::getline(source, line); ++number) {
      if (glob_matches("*[.>]wait(*", line) || glob_matches("*>synchronize(*", line)) {
        sites.insert(fmt::format("{}:{}", name, number));
      }
    }
  }
  return sites;
}

TEST(Ordering, HoldsUnderTheWorstDelaysAndNeedsEveryWait) {
  std::set<std::string> needed;
  for (const auto& [offload, overlap] : {std::pair{true, true}, {true, false}, {false, false}}) {
    for (int stage = 3; stage >= 0; --stage) {
      const ZeroSpec zero{.ranks = 2, .stage = stage, .offload = offload, .overlap = overlap};
      const std::string expected = last_weights(zero, {});
      for (const bool early_copies : {false, true}) {
        if (early_copies && !offload) continue;
        Waits all(early_copies);
        ASSERT_EQ(last_weights(zero, lazy_parts(all)), expected) << "stage " << stage;
        for (const std::string& site : all.seen()) {
          Waits all_but_one(early_copies, site);
          if (!needed.contains(site) && last_weights(zero, lazy_parts(all_but_one)) != expected) {
            needed.insert(site);
          }
        }
      }
    }
  }
  EXPECT_GE(needed.size(), 10);
  EXPECT_EQ(needed, waits_in_source());
}

TEST(Ordering, CollectivesGetDeviceBuffersOnlyAlsoWhileRecording) {
  Waits waits;
  for (int stage = 0; stage <= 3; ++stage) {
    TrainingSpec spec = small_training("gpt2");
    spec.zero = {.ranks = 2, .stage = stage, .offload = true};
    EXPECT_EQ(judge_optimized(spec, DocumentList(random_documents(14, 30, 53)), lazy_parts(waits)),
              "");
  }
}

TEST(Ordering, TheDeviceOnlyGroupDoesRefuseHostBuffers) {
  CpuBackend backend;
  const auto group = device_only(backend, std::make_unique<SoloGroup>(backend));
  EXPECT_NO_THROW(
      group->all_reduce(backend.allocate(4, at::kFloat, Place::device).narrow(0, 1, 2)));
  EXPECT_THROW(group->all_reduce(backend.allocate(4, at::kFloat, Place::host)), c10::Error);
  EXPECT_THROW(group->all_reduce(backend.allocate(4, at::kFloat, Place::pinned)), c10::Error);
}

}  // namespace
}  // namespace twinstep::optimized
