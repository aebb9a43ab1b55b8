#include "harness/workflows/count/memory.h"

#include "harness/input/scenario/model_folder.h"
#include "harness/io/errors.h"
#include "harness/workflows/job.h"

#include <ranges>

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

// Under recomputation each block keeps its input, and one at a time has all that it saves.
double activations_of(const LibraryModel& model, const TrainingSpec& training) {
  const auto blocks = static_cast<double>(model.groups.size() - 2);
  const auto input = static_cast<double>(model.hidden_size * bytes_per_element(training.precision));
  const double in_blocks =
      training.recompute ? blocks * input + model.saved_in_blocks / blocks : model.saved_in_blocks;
  return (in_blocks + model.saved_elsewhere) *
         static_cast<double>(training.batch.micro_batch_tokens);
}

/// Fills in what depends on the model. Returns its groups of parameters.
std::vector<std::vector<Parameter>> plan_for(const LibraryConfig& config, TrainingSpec training,
                                             MemoryResult& result) {
  const LibraryModel model(config, training.precision, training.batch.micro_batch_tokens,
                           /*is_only_length=*/false);
  training.model.tied_head = model.tied_head;
  result.plan = optimized::plan_state(training, model.groups);
  result.plan.activations = activations_of(model, training);
  std::ranges::copy(model.notices, std::back_inserter(result.notices));
  result.notices.emplace_back(
      "the activations are an estimate: what transformers' code keeps for backward, with the "
      "logits and without attention's scores");
  return model.groups;
}

std::vector<std::vector<Parameter>> plan_for(const TrainingSpec& training, MemoryResult& result) {
  result.plan = optimized::plan_memory(training);
  if (std::ranges::any_of(training.model.layers,
                          [](const LayerSpec& layer) { return layer.mlp.experts.has_value(); })) {
    result.notices.emplace_back(
        "the activations are an estimate, since the trainer has no experts; every rank is taken to "
        "compute all of them");
  }
  return parameter_groups(training.model);
}

}  // namespace

MemoryResult predict_memory(const MemoryRequest& request) {
  const Scenario scenario = scenario_to_count(request);
  const TrainingSpec& training = scenario.training;
  MemoryResult result{.name = scenario.name,
                      .setup = describe_setup(training),
                      .zero = training.zero,
                      .micro_batches = request.micro_batches,
                      .notices = scenario.notices};
  const auto groups = scenario.library_model ? plan_for(*scenario.library_model, training, result)
                                             : plan_for(training, result);
  for (const Parameter& each : std::views::join(groups)) {
    result.parameters += each.size();
    result.active_parameters += each.active_size();
  }
  if (request.bus_gbps && request.host_gbps && request.device_tflops) {
    if (!training.zero.offload) {
      throw InputError("the rates are for an offloaded update; add --set zero.offload=true");
    }
    result.update = optimized::predict_update_wait(
        training, groups,
        {*request.bus_gbps * 1e9, *request.host_gbps * 1e9, *request.device_tflops * 1e12});
  }
  return result;
}

}  // namespace twinstep
