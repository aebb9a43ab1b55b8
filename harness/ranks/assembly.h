#pragma once

// Where a scenario's `fault` meets the trainer. The judge never sees it.

#include "harness/input/scenario/scenario.h"
#include "optimized/checkpoint/store.h"

namespace twinstep {

/// Throws InputError, with the nearest name, if the scenario names a fault that does not exist.
void require_known_fault(const Scenario& scenario);

/// One rank of the scenario's trainer, from its first weights or from a checkpoint. It calls
/// `before_micro_batch` ahead of each forward pass.
std::unique_ptr<optimized::RankTrainer> assemble_trainer(
    const Scenario& scenario, const Corpus& corpus, const std::optional<Path>& checkpoint,
    optimized::Backend& backend, optimized::Group& group, std::function<void()> before_micro_batch);

std::unique_ptr<optimized::CheckpointStore> assemble_store(const Scenario& scenario, Path folder,
                                                           Json identity);

}  // namespace twinstep
