#include "harness/workflows/job.h"

#include "harness/input/scenario/first_weights.h"
#include "harness/io/errors.h"
#include "harness/ranks/assembly.h"
#include "harness/ranks/message.h"
#include "harness/replay/blockwise.h"
#include "harness/result/terminal.h"
#include "harness/timing/threads.h"
#include "harness/workflows/memory_need.h"
#include "optimized/backend/cuda/cuda.h"
#include "optimized/zero/memory_plan.h"
#include "reference/progress.h"

#include <algorithm>

namespace twinstep {
namespace {

constexpr int64_t kStepsSearched = 32;      // for the longest document
constexpr double kBytesPerProcess = 100e6;  // LibTorch, loaded and idle

Scenario load_for_ranks(const Path& file, const ScenarioRequest& request) {
  std::vector<std::string> overrides = request.overrides;
  if (request.launched != nullptr) {
    overrides.push_back(fmt::format("zero.ranks={}", request.launched->size()));
  }
  return load_scenario(file, overrides);
}

}  // namespace

Job::Job(const Path& file, const ScenarioRequest& request)
    : Job(load_for_ranks(file, request), request.launched) {
  if (launched != nullptr && interrupts_ranks()) {
    throw InputError(
        "{}: events restart or kill ranks, which here belong to a launcher; run it "
        "without the launcher",
        file.string());
  }
}

Job::Job(Scenario loaded, Ranks* launched)
    : scenario(std::move(loaded)),
      dataset(
          open_dataset(scenario.data, scenario.training.model.vocab_size, scenario.training.seed)),
      first_weights(twinstep::first_weights(scenario)),
      launched(launched) {
  require_known_fault(scenario);
  if (!scenario.fault.empty()) {
    scenario.notices.push_back("the trainer is broken on purpose, by the fault " + scenario.fault);
  }
  std::ranges::move(data_notices(scenario.data, dataset->report()),
                    std::back_inserter(scenario.notices));
  scenario.prepared_data = dataset->prepared_copy();
}

int Job::total_threads() const {
  const int64_t threads =
      int64_t{scenario.threads.value_or(usable_cores())} * scenario.training.zero.ranks;
  return static_cast<int>(std::min<int64_t>(threads, usable_cores()));
}

bool Job::interrupts_ranks() const {
  return std::ranges::any_of(
      scenario.events, [](const ScriptEvent& event) { return event.action != Action::overflow; });
}

ScenarioResult Job::blank_result(std::string command) const {
  return {.name = scenario.name,
          .setup = describe_setup(scenario.training),
          .command = std::move(command),
          .resolved = scenario_json(scenario),
          .notices = scenario.notices,
          .data = dataset->report()};
}

std::optional<std::string> Job::missing_device() const {
  if (scenario.training.device != Device::cuda) return std::nullopt;
  const optimized::CudaDevices gpus = optimized::find_cuda_devices();
  if (!gpus.names.empty()) return std::nullopt;
  return "device = \"cuda\" needs a GPU, but " + gpus.why_none;
}

double Job::ranks_bytes() const {
  TrainingSpec training = scenario.training;
  // A micro-batch is no larger than the data lets it be, however many tokens it may have.
  const DataReport& data = dataset->report();
  training.batch.micro_batch_tokens =
      std::min({training.batch.micro_batch_tokens, data.tokens,
                training.batch.documents * scenario.data.max_length});
  const optimized::MemoryPlan plan = optimized::plan_memory(training);
  double per_rank = kBytesPerProcess + plan.host_state + plan.staging;
  if (training.device != Device::cuda) per_rank += plan.device_state + plan.activations;
  return per_rank * (launched != nullptr ? 1 : training.zero.ranks);
}

double Job::reference_activation_bytes(double bytes_each) const {
  const TrainingSpec& training = scenario.training;
  double most = 0;
  for (int64_t step = 1; step <= std::min(training.steps, kStepsSearched); ++step) {
    most = std::max(most, reference_activations(training.model, reference::documents_of_step(
                                                                    training, *dataset, step)));
  }
  return bytes_each * most;
}

void Job::require_memory(double extra_bytes) const {
  const TrainingSpec& training = scenario.training;
  twinstep::require_memory(
      extra_bytes + ranks_bytes(),
      fmt::format("a model of {} parameters with zero.ranks = {}",
                  with_commas(parameter_count(training.model)), training.zero.ranks),
      "a smaller model, shorter documents or fewer ranks");
}

std::string describe_setup(const TrainingSpec& training) {
  const ZeroSpec& zero = training.zero;
  const std::string device =
      training.device == Device::cpu ? "" : fmt::format(" {}", name_of(training.device));
  return fmt::format("{} {}{}, {} rank{}, ZeRO-{}{}", training.model.type,
                     name_of(training.precision), device, zero.ranks, zero.ranks == 1 ? "" : "s",
                     zero.stage, zero.offload ? " offload" : "");
}

}  // namespace twinstep
