#include "harness/ranks/rank_server.h"

#include "harness/io/errors.h"
#include "harness/io/process/stop_signals.h"
#include "harness/ranks/assembly.h"
#include "harness/ranks/tap_listener.h"
#include "harness/spec/step_record_json.h"
#include "harness/timing/threads.h"
#include "harness/timing/timeline.h"
#include "optimized/backend/cpu/cpu_backend.h"
#include "optimized/backend/cuda/cuda.h"
#include "optimized/backend/emulated/emulated_backend.h"

#include <ATen/Parallel.h>
#include <csignal>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

namespace twinstep {
namespace {

// From VmHWM, since a child inherits its parent's peak in getrusage.
int64_t peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (int64_t kibibytes = 0; word == "VmHWM:" && status >> kibibytes) return kibibytes * 1024;
  }
  return 0;
}

}  // namespace

RankServer::RankServer(Placement placement) : placement_(std::move(placement)) {}
RankServer::~RankServer() = default;

Message RankServer::handle(const Message& command) {
  try {
    const Json& body = command.body;
    const auto verb = body.at("do").get<std::string>();
    // Only on a GPU is a step that stands still a hang. A CPU may need an hour for a micro-batch.
    const bool takes_step = verb.ends_with("step") || verb == "warm_up";
    watch_.begin_command(takes_step && scenario_.training.device == Device::cuda);
    if (verb == "start") return start(body);
    if (verb == "step") {
      Message reply = step();
      reply.body["stop"] = stop_requested();  // the signal may have come to this rank alone
      return reply;
    }
    if (verb == "recorded_step") return recorded_step(body.value("tapped", false));
    if (verb == "profiled_step") return profiled_step();
    if (verb == "weights") return {.tensors = trainer_->weights()};
    if (verb == "save") return save(body, {});
    if (verb == "die_in_save") return save(body, [] { std::raise(SIGKILL); });
    if (verb == "describe") return describe();
    if (verb == "rest") {
      rest_threads();
    } else if (verb == "warm_up") {
      trainer_->warm_up();
      settle();
    } else if (verb == "overflow") {
      if (body.at("rank") == group_->rank()) trainer_->overflow_next_step();
    } else {
      throw RunError("a rank does not know the command {}", verb);
    }
    return {};
  } catch (const std::exception& error) {
    Message reply = error_reply(error);
    reply.body.update(watch_.report());
    return reply;
  }
}

Message RankServer::heartbeat() const {
  Message message{.body = watch_.report()};
  message.body["heartbeat"] = true;
  return message;
}

Message RankServer::start(const Json& command) {
  trainer_.reset();
  group_.reset();
  scenario_ = scenario_from_json(command.at("scenario"), "the resolved scenario");
  const TrainingSpec& training = scenario_.training;
  use_threads(scenario_.threads.value_or(std::max(usable_cores() / placement_.local_size, 1)));
  choose_device();
  if (command.contains("prepared_data")) {
    scenario_.data = scenario_.data.of_prepared_copy(command["prepared_data"].get<std::string>());
  }
  if (std::exchange(resolved_, command.at("scenario")) != resolved_) {
    std::ofstream("/proc/self/clear_refs") << 5;  // a reused rank forgets its last scenario's peak
    backend_->forget_peak();
    dataset_ = open_dataset(scenario_.data, training.model.vocab_size, training.seed);
  }
  std::optional<Path> checkpoint;
  if (command.contains("checkpoint")) checkpoint = command["checkpoint"].get<std::string>();
  trainer_ = assemble_trainer(scenario_, *dataset_, checkpoint, *backend_, *group_,
                              [this] { watch_.begin_micro_batch(); });
  return {};
}

void RankServer::choose_device() {
  bool nccl = false;
  if (scenario_.training.device == Device::cpu) {
    device_name_ = "cpu";
    backend_ = std::make_unique<optimized::CpuBackend>(scenario_.training);
  } else if (scenario_.training.device == Device::emulated) {
    device_name_ = optimized::EmulatedBackend::kName;
    backend_ = std::make_unique<optimized::EmulatedBackend>(scenario_.training);
  } else {
    const optimized::CudaDevices gpus = optimized::find_cuda_devices();
    if (gpus.names.empty()) throw RunError("device = \"cuda\", but {}", gpus.why_none);
    const int index = placement_.local_rank % static_cast<int>(gpus.names.size());
    device_name_ = gpus.names[index];
    backend_ = optimized::make_cuda_backend(index, scenario_.training);
    nccl = every_rank_has_a_gpu(gpus.names.size());
  }
  group_ = device_only(*backend_, join_group(nccl));
}

// NCCL takes one rank a GPU. If any two ranks share one, all use Gloo.
bool RankServer::every_rank_has_a_gpu(size_t gpus) const {
  const optimized::Rendezvous& rendezvous = placement_.rendezvous;
  const auto key = [](int rank) { return fmt::format("own_gpu/{}", rank); };
  const bool own = std::cmp_less(placement_.local_rank, gpus);
  rendezvous.store->set(key(rendezvous.rank), std::vector<uint8_t>{static_cast<uint8_t>(own)});
  bool all = true;
  for (int rank = 0; rank < rendezvous.size; ++rank)
    all = all && rendezvous.store->get(key(rank))[0] != 0;
  return all;
}

std::unique_ptr<optimized::Group> RankServer::join_group(bool nccl) {
  // One rank on a GPU still goes through NCCL, so that one GPU is enough to exercise that path.
  if (placement_.rendezvous.size == 1 && !nccl)
    return std::make_unique<optimized::SoloGroup>(*backend_);
  if (!peers_[nccl]) {
    optimized::Rendezvous rendezvous = placement_.rendezvous;
    rendezvous.store =
        c10::make_intrusive<c10d::PrefixStore>(nccl ? "nccl" : "gloo", rendezvous.store);
    rendezvous.timeout = std::chrono::milliseconds(std::llround(scenario_.timeout_seconds * 1000));
    if (rendezvous.size > 1) watch_.set_timeout(scenario_.timeout_seconds);
    peers_[nccl] = nccl ? optimized::connect_nccl(rendezvous) : optimized::connect_gloo(rendezvous);
  }
  return optimized::make_c10d_group(*backend_, peers_[nccl]);
}

Message RankServer::step() {
  const StepSummary summary = trainer_->step();
  // An update that no step takes over must not slip into a pause, which is not timed.
  if (scenario_.pauses_after(summary.step)) trainer_->finish_update();
  settle();  // a timed step is over when the device is done
  return {{{"summary", summary}}};
}

Message RankServer::profiled_step() {
  if (scenario_.training.zero.overlaps_update()) trainer_->step();  // which leaves its update
  // Before nlohmann/json 3.11.3, NLOHMANN_DEFINE_TYPE does not convert to ordered_json.
  const nlohmann::json timeline =
      record_timeline([this] { trainer_->step(); }, [this] { settle(); });
  return {{{"timeline", Json(timeline)}}};
}

void RankServer::settle() { backend_->compute().record()->synchronize(); }

Message RankServer::recorded_step(bool tapped) {
  std::optional<TapListener> taps;
  if (tapped) taps.emplace(scenario_.training, [this] { watch_.begin_micro_batch(); });
  const StepRecord record = trainer_->recorded_step();
  Message reply{{{"summary", record.summary},
                 {"micro_batches", record.micro_batches.value_or(0)},
                 {"rows", record.rows},
                 {"documents", record.documents}}};
  add_with_prefix(reply.tensors, "before/", record.before.flattened());
  add_with_prefix(reply.tensors, "after/", record.after.flattened());
  add_with_prefix(reply.tensors, "gradient/", record.gradient);
  add_with_prefix(reply.tensors, "working/", record.working_weights.front());
  if (taps && record.summary.outcome == Outcome::updated) taps->report(reply);
  return reply;
}

Message RankServer::save(const Json& command, const optimized::OnFile& on_file) {
  assemble_store(scenario_, command.at("folder").get<std::string>(), command.at("identity"))
      ->save(*trainer_, /*writer=*/group_->rank() == 0, command.at("keep"), on_file);
  return {};
}

Message RankServer::describe() const {
  Message reply{
      {{"device", device_name_},
       {"matmul", backend_->kernels().matmul_library(dtype_of(scenario_.training.precision))},
       {"transport", group_->transport()},
       {"threads", at::get_num_threads()},
       {"device_bytes", trainer_->state_bytes().device},
       {"host_bytes", trainer_->state_bytes().host},
       {"peak_bytes", peak_resident_bytes()}}};
  if (const auto use = backend_->memory_use(); use && scenario_.training.device == Device::cuda) {
    reply.body["peak_gpu_bytes"] = use->peak_bytes;
  }
  return reply;
}

}  // namespace twinstep
