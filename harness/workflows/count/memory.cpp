#include "harness/workflows/count/memory.h"

#include "harness/input/scenario/model_folder.h"
#include "harness/io/errors.h"
#include "harness/workflows/job.h"

namespace twinstep {
namespace {

Scenario scenario_to_count(const MemoryRequest& request) {
  const Path& path = request.scenario;
  std::error_code error;
  const bool is_file =
      std::filesystem::exists(path, error) && !std::filesystem::is_directory(path, error);
  if (path.extension() == ".toml" || (is_file && path.extension() != ".json")) {
    return load_scenario(path, request.overrides, ConfigUse::count);
  }
  Scenario scenario = scenario_of_config(find_config(path), request.overrides);
  scenario.name = path;
  return scenario;
}

}  // namespace

MemoryResult predict_memory(const MemoryRequest& request) {
  const Scenario scenario = scenario_to_count(request);
  const TrainingSpec& training = scenario.training;
  MemoryResult result{.name = scenario.name,
                      .setup = describe_setup(training),
                      .parameters = parameter_count(training.model),
                      .active_parameters = active_parameter_count(training.model),
                      .zero = training.zero,
                      .micro_batches = request.micro_batches,
                      .plan = optimized::plan_memory(training),
                      .notices = scenario.notices};
  if (request.bus_gbps && request.host_gbps && request.device_tflops) {
    if (!training.zero.offload) {
      throw InputError("the rates are for an offloaded update; add --set zero.offload=true");
    }
    result.update = optimized::predict_update_wait(
        training,
        {*request.bus_gbps * 1e9, *request.host_gbps * 1e9, *request.device_tflops * 1e12});
  }
  if (std::ranges::any_of(training.model.layers,
                          [](const LayerSpec& layer) { return layer.mlp.experts.has_value(); })) {
    result.notices.emplace_back(
        "the activations are an estimate, since the trainer has no experts; every rank is taken to "
        "compute all of them");
  }
  return result;
}

}  // namespace twinstep
