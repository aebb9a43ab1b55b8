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
};

/// Trains with the optimized trainer alone, from the newest checkpoint in `out` if there is one.
/// A signal to stop makes it save after the current step, and return.
TrainResult run_training(const TrainRequest& request, Observer& observer);

}  // namespace twinstep
