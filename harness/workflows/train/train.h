#pragma once

#include "harness/io/observer.h"
#include "harness/result/train_result.h"
#include "harness/workflows/scenario_request.h"

#include <atomic>

namespace twinstep {

struct TrainRequest : ScenarioRequest {
  Path scenario;
  Path out;
  std::optional<double> peak_tflops;  // of one device
  /// If given, it is called once the input has been read. When the flag that it returns is set,
  /// training saves after the current step and stops.
  std::function<const std::atomic<bool>&()> watch_for_stop;
};

/// Trains with the optimized trainer alone, from the newest checkpoint in `out` if there is one.
TrainResult run_training(const TrainRequest& request, Observer& observer);

}  // namespace twinstep
