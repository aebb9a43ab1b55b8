#include "harness/workflows/bench/ladder.h"

#include <fmt/format.h>

namespace twinstep {

std::vector<Rung> ladder_of(const Scenario& scenario, int total_threads) {
  const TrainingSpec& training = scenario.training;
  const ZeroSpec& zero = training.zero;
  const bool cpu = training.device == Device::cpu;

  // Each with the overrides that turn it off.
  std::vector<Rung> techniques;
  if (training.batch.packing) techniques.push_back({"+ packed sequences", {"batch.packing=false"}});
  if (training.batch.packs_trees()) {
    techniques.push_back({"+ shared prefixes", {"batch.share_prefixes=false"}});
  }
  if (cpu && training.matmul != MatmulLibrary::libtorch) {
    techniques.push_back({"+ fast matrix products", {"matmul=libtorch"}});
  }
  if (training.fused_kernels) {
    techniques.push_back({"+ fused kernels", {"fused_kernels=false"}});
  }
  if (training.fused_optimizer) {
    techniques.push_back({"+ fused optimizer", {"fused_optimizer=false"}});
  }
  if (zero.ranks > 1) {
    techniques.push_back({fmt::format("+ {} ranks, ZeRO-{}", zero.ranks, zero.stage),
                          {"zero.ranks=1", fmt::format("threads={}", total_threads)}});
  }
  if (zero.offload) techniques.push_back({"+ offload", {"zero.offload=false"}});
  if (zero.overlaps_update()) techniques.push_back({"+ overlapped update", {"zero.overlap=false"}});

  std::vector<Rung> rungs{{"padded rows, LibTorch calls"}};
  for (const Rung& technique : techniques) {
    for (Rung& below : rungs) {
      below.overrides.insert(below.overrides.end(), technique.overrides.begin(),
                             technique.overrides.end());
    }
    rungs.push_back({technique.name});
  }
  return rungs;
}

}  // namespace twinstep
