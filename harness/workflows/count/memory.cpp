#include "harness/cli/commands.h"
#include "harness/workflows/job.h"
#include "harness/result/terminal.h"
#include "optimized/zero/memory_plan.h"

#include <fmt/format.h>

namespace twinstep {

CommandResult memory_command(const MemoryOptions& options) {
  const Scenario scenario = load_scenario(options.scenario, options.overrides);
  const TrainingSpec& training = scenario.training;
  const optimized::MemoryPlan plan = optimized::plan_memory(training);
  const auto in_a_step = [&](const optimized::Traffic& traffic) {
    return traffic.per_step + traffic.per_micro_batch * static_cast<double>(options.micro_batches);
  };
  const double device_peak = plan.device_state + plan.activations + plan.buckets_in_flight;
  const double host_peak = plan.host_state + plan.staging;

  const auto bytes = [](double count) {
    return count == 0 ? std::string("-") : in_units(count, "B");
  };
  const bool offload = training.zero.offload;
  fmt::print(
      "{}: {} parameters, {}\n\n{}\n{}", scenario.name,
      with_commas(parameter_count(training.model)), describe_setup(training),
      format_table(
          {{"each rank holds", "device", "host"},
           {"working weights", bytes(plan.working_weights), bytes(0)},
           {"gradients", bytes(plan.device_gradients), bytes(plan.host_gradients)},
           {"master weights, moments", bytes(offload ? 0 : plan.optimizer_state),
            bytes(offload ? plan.optimizer_state : 0)},
           {"= between micro-batches", bytes(plan.device_state), bytes(plan.host_state)},
           {"activations", bytes(plan.activations), bytes(0)},
           {"buckets in flight, staging", bytes(plan.buckets_in_flight), bytes(plan.staging)},
           {"= at the peak", bytes(device_peak), bytes(host_peak)}},
          {1, 2}),
      format_table(
          {{"each rank moves", "each step", "each micro-batch"},
           {"device to host", bytes(plan.to_host.per_step), bytes(plan.to_host.per_micro_batch)},
           {"host to device", bytes(plan.to_device.per_step),
            bytes(plan.to_device.per_micro_batch)},
           {"to other ranks", bytes(plan.to_peers.per_step), bytes(plan.to_peers.per_micro_batch)}},
          {1, 2}));

  // All ranks hold the same, but results have one figure a rank, and so does this.
  const auto whole = [](double count) {
    return count < 0x1p63 ? Json(std::llround(count)) : Json(count);
  };
  const auto per_rank = [&](double count) { return Json(training.zero.ranks, whole(count)); };
  return {ExitCode::ok,
          {{"format", "twinstep-memory/1"},
           {"name", scenario.name},
           {"parameters", parameter_count(training.model)},
           {"micro_batches", options.micro_batches},
           {"state_bytes_per_rank", per_rank(plan.device_state + plan.host_state)},
           {"device_state_bytes_per_rank", per_rank(plan.device_state)},
           {"host_state_bytes_per_rank", per_rank(plan.host_state)},
           {"peak_bytes", {{"device", whole(device_peak)}, {"host", whole(host_peak)}}},
           {"transferred_bytes_per_step",
            {{"to_host", whole(in_a_step(plan.to_host))},
             {"to_device", whole(in_a_step(plan.to_device))},
             {"to_other_ranks", whole(in_a_step(plan.to_peers))}}}}};
}

}  // namespace twinstep
