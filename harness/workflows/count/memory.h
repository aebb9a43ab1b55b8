#pragma once

#include "harness/io/files.h"
#include "harness/result/memory_result.h"
#include "harness/workflows/scenario_request.h"

namespace twinstep {

struct MemoryRequest : ScenarioRequest {
  Path scenario;              // or a model, as `flops` takes it
  int64_t micro_batches = 1;  // per rank and step
  // All or none.
  std::optional<double> bus_gbps;
  std::optional<double> host_gbps;
  std::optional<double> device_tflops;
};

/// What each rank would hold and move. Nothing is run, and no data is read.
MemoryResult predict_memory(const MemoryRequest& request);

}  // namespace twinstep
