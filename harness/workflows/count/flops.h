#pragma once

#include "harness/input/data/data_spec.h"
#include "harness/result/flops_result.h"

namespace twinstep {

struct FlopsRequest {
  Path config;                        // a config.json, its folder, or a name on the hub
  std::optional<int64_t> length;      // of a document; with a data file, the most
  std::optional<int64_t> batch;       // documents in the step
  DataSpec data;                      // without a path, every document has `length` tokens
  std::optional<double> step_time;    // seconds
  std::optional<double> peak_tflops;  // of one device
  int64_t devices = 1;
};

FlopsResult count_flops(const FlopsRequest& request);

}  // namespace twinstep
