#include "harness/result/memory_result.h"

#include "harness/result/terminal.h"

#include <fmt/format.h>

namespace twinstep {
namespace {

double device_peak(const optimized::MemoryPlan& plan) {
  return plan.device_state + plan.activations + plan.buckets_in_flight;
}

double host_peak(const optimized::MemoryPlan& plan) { return plan.host_state + plan.staging; }

std::string format_wait(const std::optional<optimized::UpdateWait>& update) {
  if (!update) return "";
  return fmt::format(
      "\nThe update takes {:.3g} s, and a micro-batch's forward pass {:.3g} s. The device waits "
      "{:.3g} s a step, {:.0f}% of the update.\n",
      update->update, update->forward, update->wait, 100 * update->wait / update->update);
}

}  // namespace

Json memory_json(const MemoryResult& result) {
  const optimized::MemoryPlan& plan = result.plan;
  const auto whole = [](double bytes) {
    return bytes < 0x1p63 ? Json(std::llround(bytes)) : Json(bytes);
  };
  // All ranks hold the same. The figure is repeated, to match the lists in a run's result.
  const auto per_rank = [&](double bytes) { return Json(result.zero.ranks, whole(bytes)); };
  const auto in_a_step = [&](const optimized::Traffic& traffic) {
    return whole(traffic.per_step +
                 traffic.per_micro_batch * static_cast<double>(result.micro_batches));
  };
  Json json{
      {"format", "twinstep-memory/1"},
      {"name", result.name},
      {"parameters", result.parameters},
      {"active_parameters", result.active_parameters},
      {"notices", result.notices},
      {"micro_batches", result.micro_batches},
      {"state_bytes_per_rank", per_rank(plan.device_state + plan.host_state)},
      {"device_state_bytes_per_rank", per_rank(plan.device_state)},
      {"host_state_bytes_per_rank", per_rank(plan.host_state)},
      {"peak_bytes", {{"device", whole(device_peak(plan))}, {"host", whole(host_peak(plan))}}},
      {"transferred_bytes_per_step",
       {{"to_host", in_a_step(plan.to_host)},
        {"to_device", in_a_step(plan.to_device)},
        {"to_other_ranks", in_a_step(plan.to_peers)}}}};
  if (const auto& update = result.update) {
    json["update_seconds"] = {
        {"update", update->update}, {"forward", update->forward}, {"wait", update->wait}};
  }
  return json;
}

std::string format_memory(const MemoryResult& result) {
  const optimized::MemoryPlan& plan = result.plan;
  const auto row = [](const char* name, double left, double right) {
    const auto cell = [](double bytes) { return bytes == 0 ? "-" : in_units(bytes, "B"); };
    return std::vector<std::string>{name, cell(left), cell(right)};
  };
  const bool offload = result.zero.offload;
  const Table holds{{"each rank holds", "device", "host"},
                    row("working weights", plan.working_weights, 0),
                    row("gradients", plan.device_gradients, plan.host_gradients),
                    row("master weights, moments", offload ? 0 : plan.optimizer_state,
                        offload ? plan.optimizer_state : 0),
                    row("= between micro-batches", plan.device_state, plan.host_state),
                    row("activations", plan.activations, 0),
                    row("buckets in flight, staging", plan.buckets_in_flight, plan.staging),
                    row("= at the peak", device_peak(plan), host_peak(plan))};
  const Table moves{{"each rank moves", "each step", "each micro-batch"},
                    row("device to host", plan.to_host.per_step, plan.to_host.per_micro_batch),
                    row("host to device", plan.to_device.per_step, plan.to_device.per_micro_batch),
                    row("to other ranks", plan.to_peers.per_step, plan.to_peers.per_micro_batch)};
  return fmt::format("{}: {} parameters, {}\n\n{}\n{}", result.name, with_commas(result.parameters),
                     result.setup, format_table(holds, {1, 2}), format_table(moves, {1, 2})) +
         format_wait(result.update) + format_notices(result.notices);
}

}  // namespace twinstep
