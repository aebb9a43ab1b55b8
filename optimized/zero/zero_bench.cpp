// The optimizer's step, and the collectives.

#include "harness/testing/benchmarks.h"
#include "harness/testing/gpt2.h"
#include "optimized/collectives/c10d_group.h"
#include "optimized/model/layout.h"
#include "optimized/zero/resident_optimizer.h"
#include "reference/optimizers/optimizer.h"

#include <ATen/ops/full.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <future>

namespace twinstep::testing {
namespace {

using namespace twinstep::optimized;

OptimizerSpec lamb_with_decay() { return {.weight_decay = 0.01}; }

at::Tensor filled(const Parameter& parameter) { return at::full(parameter.shape, 0.02F); }

// The least that any Adam moves: it reads w, m, v and the gradient, and writes the first three.
Work step_work() {
  return {.bytes = 7.0 * sizeof(float) * static_cast<double>(parameter_count(gpt2_124m()))};
}

// On GPT-2's 124M parameters. With `clipping` it takes the gradient's norm first.
void lamb(benchmark::State& state, const BackendPtr& backend, Precision precision, bool clipping) {
  SoloGroup group(*backend);
  const Partition partition(ModelLayout(gpt2_124m()).buckets, {}, precision, *backend, group);
  const auto optimizer = make_optimizer(partition, lamb_with_decay(), {filled});
  for (size_t bucket = 0; bucket < partition.plan.buckets(); ++bucket) {
    optimizer->gradients().piece(bucket).fill_(0.01);
  }
  int64_t updates = 0;
  const auto step = [&] {
    const double norm = clipping ? optimizer->gradient_norm() : 0;
    optimizer->step(UpdateRule(lamb_with_decay(), ++updates, 1e-3, 1, norm));
  };
  measure(state, step_work(), step, backend.get());
}

void reference_lamb(benchmark::State& state) {
  const auto tensors = [] { return all_weights(gpt2_124m(), filled); };
  OptimizerState own{tensors(), {{"m", tensors()}, {"v", tensors()}}};
  const TensorMap gradient = tensors();
  int64_t updates = 0;
  measure(state, step_work(), [&] {
    ++updates;
    for (auto& [name, weight] : own.weights) {
      const reference::TensorStep step = reference::step_tensor(
          lamb_with_decay(), name, updates, 1e-3, weight, gradient.at(name), own.slots_of(name));
      weight = weight + step.change;
      own.set_slots_of(name, step.slots);
    }
  });
}

/// One of two ranks, each on a thread, over Gloo on loopback. Its buffer is a block's gradient.
struct Rank {
  static constexpr int64_t kFloats = 3 << 20;

  CpuBackend backend;
  at::Tensor whole = backend.allocate(kFloats, at::kFloat, Place::device).zero_();
  at::Tensor piece = backend.allocate(kFloats / 2, at::kFloat, Place::device).zero_();
  c10::intrusive_ptr<c10d::Backend> gloo;
  std::unique_ptr<Group> group;
};

void collective(benchmark::State& state, const std::function<void(Rank&)>& call) {
  std::array<Rank, 2> ranks;
  const auto on_both = [&](const std::function<void(int)>& body) {
    std::future<void> other = std::async(std::launch::async, body, 1);
    body(0);
    other.get();
  };
  const auto store = c10::make_intrusive<c10d::HashStore>();
  on_both([&](int i) {
    ranks[i].gloo = connect_gloo({.store = store, .rank = i, .size = 2});
    ranks[i].group = make_c10d_group(ranks[i].backend, ranks[i].gloo);
  });
  measure(state, {.bytes = sizeof(float) * Rank::kFloats},
          [&] { on_both([&](int i) { call(ranks[i]); }); });
}

}  // namespace

void add_zero_cases() {
  for (const auto& [name, backend] : devices()) {
    add_case("lamb/" + name + "/fp32", lamb, backend, Precision::fp32, false);
    add_case("lamb/" + name + "/bf16", lamb, backend, Precision::bf16, false);
    add_case("lamb_with_clipping/" + name + "/fp32", lamb, backend, Precision::fp32, true);
  }
  add_case("lamb/reference/fp32", reference_lamb);

  // `plain` is Gloo's own collective of that name.
  const auto add = [](const char* name, void (*call)(Rank&)) { add_case(name, collective, call); };
  add("all_reduce/cpu", [](Rank& rank) { rank.group->all_reduce(rank.whole)->synchronize(); });
  add("reduce_scatter/cpu",
      [](Rank& rank) { rank.group->reduce_scatter(rank.whole)->synchronize(); });
  add("reduce_scatter/plain",
      [](Rank& rank) { rank.gloo->_reduce_scatter_base(rank.piece, rank.whole)->wait(); });
  add("all_gather/cpu", [](Rank& rank) { rank.group->all_gather(rank.whole)->synchronize(); });
  add("all_gather/plain",
      [](Rank& rank) { rank.gloo->_allgather_base(rank.whole, rank.piece)->wait(); });
}

}  // namespace twinstep::testing
