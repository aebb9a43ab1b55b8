#include "harness/replay/noise_runs.h"

#include "harness/io/json.h"

#include <noise_runs_json.h>

namespace twinstep {

std::vector<NoiseRun> noise_runs(Precision precision) {
  std::vector<NoiseRun> runs;
  for (const Json& each : Json::parse(kNoiseRunsJson)) {
    const NoiseRun run{each.at("fused"), each.at("loss_factor"), each.at("wide_activations"),
                       each.at("nudged_logits")};
    if (!run.wide_activations || precision != Precision::fp32)
      runs.push_back(run);  // else a repeat
  }
  return runs;
}

}  // namespace twinstep
