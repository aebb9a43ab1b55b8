#pragma once

#include "harness/io/json.h"
#include "optimized/zero/memory_plan.h"
#include "optimized/zero/update_wait.h"

namespace twinstep {

struct MemoryResult {
  std::string name;
  std::string setup;
  int64_t parameters = 0;
  int64_t active_parameters = 0;
  ZeroSpec zero;
  int64_t micro_batches = 0;  // per rank and step
  optimized::MemoryPlan plan;
  std::optional<optimized::UpdateWait> update;  // if rates were given
  std::vector<std::string> notices;
};

/// The "twinstep-memory/1" document.
Json memory_json(const MemoryResult& result);
std::string format_memory(const MemoryResult& result);

}  // namespace twinstep
