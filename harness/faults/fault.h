#pragma once

// Deliberately broken parts of the optimized trainer. docs/contributing.md says how to add one.

#include "optimized/checkpoint/store.h"

namespace twinstep::faults {

using namespace optimized;

/// One rank of the trainer, just before it is put together.
struct Assembly {
  const TrainingSpec& spec;
  const Corpus& corpus;
  WeightSource first_weights;
  Backend& backend;
  Group& group;
  Start start;  // has `progress` only in a resumed run
  Parts parts;
  double size = 0;  // of a probe's error
};

using StorePtr = std::unique_ptr<CheckpointStore>;

struct Fault {
  std::string_view name;
  /// Wraps or replaces parts. They may keep the assembly's references, but not the assembly.
  void (*install)(Assembly&) = nullptr;
  /// Replaces the checkpoint store.
  StorePtr (*store)(Path folder, Json identity) = nullptr;
};

/// By name; null if there is none.
const Fault* find_fault(std::string_view name);
std::vector<Fault> all_faults();

std::vector<Fault> accumulation_faults();
std::vector<Fault> packing_faults();
std::vector<Fault> tree_faults();
std::vector<Fault> kernel_faults();
std::vector<Fault> optimizer_faults();
std::vector<Fault> offload_faults();
std::vector<Fault> flop_faults();
std::vector<Fault> resume_faults();
/// Errors of a chosen size, for measuring the smallest error that the judge catches.
std::vector<Fault> probes();

/// Replaces `part` by a function that calls wrapper(old part, arguments...).
template <typename Part, typename Wrapper>
void wrap(Part& part, Wrapper wrapper) {
  part = std::bind_front(std::move(wrapper), std::move(part));
}

/// Replaces the optimizer by a class that derives from ZeroOptimizer.
template <typename Optimizer>
void use_optimizer(Assembly& assembly) {
  assembly.parts.optimizer = [spec = assembly.spec.optimizer](const Partition& partition,
                                                              const StateSource& source) {
    return std::make_unique<Optimizer>(partition, spec, source);
  };
}

/// The micro-batches of a rank in the first step: what its user would configure as the window.
int64_t configured_window(const Assembly& assembly);

}  // namespace twinstep::faults
