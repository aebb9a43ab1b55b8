// What a step costs a GPU beside its arithmetic: launches, waits and memory.

#include "harness/testing/thread_ranks.h"
#include "optimized/backend/emulated/emulated_backend.h"
#include "optimized/backend/emulated/emulated_device.h"
#include "optimized/backend/span.h"
#include "optimized/zero/memory_plan.h"

#include <ATen/record_function.h>

namespace twinstep::optimized {
namespace {

using namespace twinstep::testing;

/// Counts this thread's launches and waits on the test device. Unless it is known to make only a
/// view, a call of ATen is one launch, or a wait if it reads or crosses to the host.
class Census {
 public:
  struct Counts {
    int launches = 0;
    int waits = 0;
    int waits_in_optimizer = 0;
    int waits_in_passes = 0;  // forward and backward
  };

  static Counts of(const std::function<void()>& body) {
    own() = {};
    const at::CallbackHandle handle =
        at::addThreadLocalCallback(at::RecordFunctionCallback(enter, leave).needsInputs(true));
    body();
    at::removeCallback(handle);
    return own().counts_;
  }

 private:
  static Census& own() {
    thread_local Census census;
    return census;
  }

  bool within(std::string_view prefix) const {
    return std::ranges::any_of(open_,
                               [&](const std::string& each) { return each.starts_with(prefix); });
  }

  static bool is_view(std::string_view name) {
    static const std::set<std::string_view> views{
        "aten::as_strided",       "aten::flatten",   "aten::narrow",
        "aten::select",           "aten::split",     "aten::t",
        "aten::split_with_sizes", "aten::unflatten", "aten::view",
        "aten::view_as",          "aten::chunk"};
    return views.contains(name);
  }

  static bool crosses(const at::RecordFunction& call) {
    const auto inputs = call.inputs();
    return is_tagged_device(inputs[0].toTensor()) != is_tagged_device(inputs[1].toTensor());
  }

  void count(const at::RecordFunction& call, const std::string& name) {
    static const std::set<std::string_view> reads{"aten::item", "aten::nonzero", "aten::equal"};
    if (name == EmulatedBackend::kHostWait || reads.contains(name) ||
        (name == "aten::copy_" && crosses(call))) {
      ++counts_.waits;
      if (within("optimizer")) ++counts_.waits_in_optimizer;
      if (within("forward") || within("head and loss") || within("backward")) {
        ++counts_.waits_in_passes;
      }
    } else if (name == emulated::kLaunch || (name.starts_with("aten::") && !is_view(name))) {
      ++counts_.launches;
    }
  }

  static std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& call) {
    Census& census = own();
    if (!census.within("aten::") && !census.within(emulated::kLaunch)) {
      census.count(call, call.name());
    }
    census.open_.emplace_back(call.name());
    return nullptr;
  }

  // A span's name is all that tells it apart, and they do not always end in order.
  static void leave(const at::RecordFunction& call, at::ObserverContext*) {
    std::vector<std::string>& open = own().open_;
    open.erase(std::prev(std::find(open.rbegin(), open.rend(), call.name()).base()));
  }

  std::vector<std::string> open_;
  Counts counts_;
};

/// Rank 0 among others that send nothing. The numbers are wrong, and the calls are the real ones.
class SilentPeers final : public Group {
 public:
  SilentPeers(Backend& backend, int size) : Group(backend, 0, size) {}

  std::string transport() const override { return "none"; }
  EventPtr all_reduce(const at::Tensor&) override {
    return backend().collective_event([] {});
  }
  EventPtr reduce_scatter(const at::Tensor& buffer) override { return all_reduce(buffer); }
  EventPtr all_gather(const at::Tensor& buffer) override {
    const Span span("aten::view");  // so that the stand-in's own copy is not counted
    const at::Tensor pieces = buffer.view({size(), -1});
    for (int rank = 1; rank < size(); ++rank) pieces[rank].copy_(pieces[0]);
    return all_reduce(buffer);
  }
};

// Heads that flash attention takes, in groups where the family has them, and an odd vocabulary.
TrainingSpec costed_training(const std::string& family, int layers,
                             Device device = Device::emulated) {
  TrainingSpec spec = small_training(family, Precision::bf16);
  spec.device = device;
  spec.steps = 100;
  spec.model = small_model(
      family,
      family == "gpt2"
          ? fmt::format(
                R"({{"num_hidden_layers": {}, "hidden_size": 32, "num_attention_heads": 2, "n_inner": 64}})",
                layers)
          : fmt::format(R"({{"num_hidden_layers": {}, "hidden_size": 32,
                                    "intermediate_size": 64, "num_attention_heads": 4,
                                    "num_key_value_heads": 2, "head_dim": 8}})",
                        layers));
  return spec;
}

constexpr int kCases = 16;

TrainingSpec costed_case(int number, Device device) {
  const std::vector<std::string> families = trained_families();
  TrainingSpec spec = costed_training(families[number % families.size()], 2, device);
  spec.recompute = number % 3 == 0;
  spec.zero = {.ranks = 1 + number / 4 % 2, .stage = number % 4, .offload = number >= 8};
  return spec;
}

struct Costed {
  explicit Costed(const TrainingSpec& spec)
      : Costed(spec, random_documents(100, 30, spec.model.vocab_size)) {}
  Costed(const TrainingSpec& spec, std::vector<Document> documents)
      : corpus(std::move(documents)),
        backend(backend_for(spec)),
        group(*backend, spec.zero.ranks),
        trainer(spec, corpus, start_from(random_weights(spec.model)), *backend, group) {
    trainer.step();  // to the steady state
  }

  Census::Counts step() {
    return Census::of([&] { EXPECT_EQ(trainer.step().outcome, Outcome::updated); });
  }
  MemoryUse memory() const { return backend->memory_use().value_or(MemoryUse{}); }

  DocumentList corpus;
  std::unique_ptr<Backend> backend;
  SilentPeers group;
  RankTrainer trainer;
};

int launches_a_layer(const std::string& family, bool fused, bool shares = false) {
  const auto launches = [&](int layers) {
    TrainingSpec spec = costed_training(family, layers);
    spec.fused_kernels = fused;
    spec.batch.share_prefixes = shares;
    spec.batch.micro_batch_tokens = 4096;  // one micro-batch
    std::vector<Document> documents = random_documents(100, 30, spec.model.vocab_size);
    for (Document& each : documents) each.input_ids[0] = 1;
    return Costed(spec, documents).step().launches;
  };
  return (launches(4) - launches(2)) / 2 - 1;  // one clears the layer's gradient, once a step
}

TEST(GpuCosts, AtMost30LaunchesALayerForwardAndBackward) {
  for (const std::string& family : trained_families()) {
    const int launches = launches_a_layer(family, /*fused=*/true);
    RecordProperty(family, launches);
    EXPECT_LE(launches, 30) << family;
    EXPECT_GE(launches, 12 + 4) << family;  // its products, and attention
  }
  EXPECT_GT(launches_a_layer("llama", /*fused=*/false), 100);
  EXPECT_LE(launches_a_layer("llama", /*fused=*/true, /*shares=*/true), 26 + 10);
}

TEST(GpuCosts, NoWaitInAMicroBatchAndOneInAResidentOptimizerStep) {
  for (int i = 0; i < kCases; ++i) {
    TrainingSpec spec = costed_case(i, Device::emulated);
    SCOPED_TRACE(fmt::format("case {}", i));
    spec.batch = {.documents = 12, .micro_batch_tokens = 32};
    const Census::Counts many = Costed(spec).step();
    spec.batch.micro_batch_tokens = 4096;
    const Census::Counts one = Costed(spec).step();

    EXPECT_GT(many.launches, 2 * one.launches);
    EXPECT_EQ(many.waits, one.waits);
    EXPECT_EQ(many.waits_in_passes, 0);
    if (spec.zero.offload) continue;
    EXPECT_EQ(many.waits_in_optimizer, 1);
    // The other is for the step's loss, and with several ranks one more for their sums.
    EXPECT_EQ(many.waits, 1 + spec.zero.ranks);
  }
}

void expect_no_allocation(Device device) {
  for (int i = 0; i < kCases; ++i) {
    TrainingSpec spec = costed_case(i, device);
    spec.batch = {.documents = 12, .micro_batch_tokens = 64};
    Costed run(spec);
    const int64_t allocations = run.memory().allocations;
    EXPECT_GT(allocations, 0);
    for (int step = 0; step < 2; ++step) run.trainer.step();
    EXPECT_EQ(run.memory().allocations, allocations) << "case " << i;
  }
}

// With the fullest micro-batches that the plan allows for.
void expect_planned_memory(Device device) {
  constexpr double kScratch = sizeof(float) * gpu::SumScratch::kFloats;  // it would hide the rest
  const std::vector<int64_t> tokens(128, 1);
  for (int i = 0; i < kCases; ++i) {
    TrainingSpec spec = costed_case(i, device);
    spec.batch = {
        .documents = 4, .micro_batch_tokens = 512 / spec.zero.ranks, .share_prefixes = false};
    backend_for(spec)->forget_peak();
    const Costed run(spec, std::vector<Document>(4, {tokens, tokens}));
    const MemoryPlan plan = plan_memory(spec);
    const double planned = plan.device_state + plan.activations + plan.buckets_in_flight - kScratch;
    const double peak = static_cast<double>(run.memory().peak_bytes) - kScratch;
    EXPECT_LE(peak, planned) << "case " << i;
    if (device == Device::emulated) {  // cuBLAS's workspaces are smaller on some GPUs
      EXPECT_GE(peak, 0.8 * planned) << "case " << i;
    }

    // A tree with the most keys for its rows.
    spec.batch = {.documents = 32, .micro_batch_tokens = 128};
    std::vector<Document> group(32, Document{tokens, tokens}.slice(0, 97));
    for (size_t answer = 0; answer < group.size(); ++answer)
      group[answer].input_ids.back() = static_cast<int64_t>(answer);
    backend_for(spec)->forget_peak();
    const MemoryPlan of_tree = plan_memory(spec);
    EXPECT_LE(Costed(spec, group).memory().peak_bytes,
              of_tree.device_state + of_tree.activations + of_tree.buckets_in_flight)
        << "case " << i;
  }
}

TEST(GpuCosts, AStepAllocatesNothing) { expect_no_allocation(Device::emulated); }
TEST(GpuCosts, MemoryIsAsPlanned) { expect_planned_memory(Device::emulated); }

TEST(GpuCosts, OnAGpuAStepAllocatesNothingAndMemoryIsAsPlanned) {
  TWINSTEP_NEEDS_GPU();
  expect_no_allocation(Device::cuda);
  expect_planned_memory(Device::cuda);
}

}  // namespace
}  // namespace twinstep::optimized
