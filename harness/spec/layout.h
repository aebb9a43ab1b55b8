#pragma once

#include "harness/io/tensor_map.h"

#include <array>
#include <vector>

namespace twinstep {

/// Two ranks' copies of a tensor, which should be equal and are not.
struct ReplicaDifference {
  std::string kind;  // as a trace names it, such as weights or raw_grad
  std::string tensor;
  std::array<int64_t, 2> ranks{};
  double distance = 0;
  double size = 0;
};

/// How a recorded trainer is spread over ranks. All is empty for a single process.
struct Layout {
  std::map<std::string, int64_t> ways;        // such as FSDP2, each with its ranks or stages
  std::map<std::string, int64_t> dimensions;  // of its meshes, by name
  std::map<std::string, int64_t> copies;      // of each element, for the tensors that have several
  std::vector<int64_t> data_ranks;            // one for each share of the data
  std::vector<ReplicaDifference> replicas;
  /// For each element, the first rank that holds it. Only in a step whose gradient was changed.
  TensorMap shards;
};

}  // namespace twinstep
