#include "harness/ranks/cluster.h"

#include "harness/io/errors.h"
#include "harness/io/process/stop_signals.h"
#include "harness/ranks/tap_listener.h"
#include "harness/spec/step_record_json.h"

namespace twinstep {

std::vector<Message> Cluster::call(const char* verb, Json arguments) {
  arguments["do"] = verb;
  return (launched_ != nullptr ? *launched_ : *children_).call({std::move(arguments)});
}

void Cluster::start(const ZeroSpec& zero, const std::optional<Path>& checkpoint) {
  scenario_.training.zero = zero;
  scenario_.events.clear();  // ranks play none, and would refuse one that names a missing rank
  if (launched_ == nullptr && (!children_ || children_->size() != zero.ranks)) {
    stop();
    const ChildRanksSpec spec{.size = zero.ranks,
                              .stall_seconds = scenario_.stall_seconds,
                              .timeout_seconds = scenario_.timeout_seconds};
    children_ = pool_ != nullptr ? pool_->take(spec) : std::make_unique<ChildRanks>(spec);
  }
  Json arguments{{"scenario", scenario_json(scenario_)}};
  if (scenario_.prepared_data && launched_ == nullptr) {
    arguments["prepared_data"] = *scenario_.prepared_data;
  }
  if (checkpoint) arguments["checkpoint"] = std::filesystem::absolute(*checkpoint);
  call("start", std::move(arguments));
}

void Cluster::stop() {
  if (pool_ != nullptr && children_) pool_->give_back(std::move(children_));
  children_.reset();
}

void Cluster::kill(int rank) {
  children_->kill(rank);
  expect_loss(rank, [this] { step(); });
}

void Cluster::kill_in_save(const optimized::CheckpointStore& store) {
  expect_loss(0, [&] { call("die_in_save", save_arguments(store)); });
}

void Cluster::expect_loss(int rank, const std::function<void()>& action) {
  try {
    action();
  } catch (const RankFailure&) {
    stop();
    return;
  }
  throw RunError("rank {} was killed, and the run did not notice", rank);
}

StepSummary Cluster::step() {
  const std::vector<Message> replies = call("step");
  for (const Message& reply : replies) {
    if (reply.body.value("stop", false)) request_stop();
  }
  return replies[0].body.at("summary").get<StepSummary>();
}

StepRecord Cluster::recorded_step(bool tapped) {
  const std::vector<Message> replies = call("recorded_step", {{"tapped", tapped}});
  const TensorMap& tensors = replies[0].tensors;
  const auto state = [&](const std::string& prefix) {
    return OptimizerState::from_flattened(with_prefix(tensors, prefix));
  };
  StepRecord record{.summary = replies[0].body.at("summary").get<StepSummary>(),
                    .ranks = std::ssize(replies),
                    .before = state("before/"),
                    .gradient = with_prefix(tensors, "gradient/"),
                    .after = state("after/")};
  for (const Message& reply : replies) {
    record.micro_batches =
        std::max<int64_t>(record.micro_batches.value_or(0), reply.body.at("micro_batches"));
    record.working_weights.push_back(with_prefix(reply.tensors, "working/"));
    for (const Json& rows : reply.body.at("rows")) record.rows.push_back(rows);
    for (const Json& document : reply.body.at("documents")) {
      record.documents.push_back(document.get<Document>());
    }
  }
  add_tap_reports(replies, record);
  return record;
}

TensorMap Cluster::weights() { return call("weights")[0].tensors; }

void Cluster::warm_up() { call("warm_up"); }

std::vector<Timeline> Cluster::profiled_step() {
  std::vector<Timeline> timelines;
  for (const Message& reply : call("profiled_step")) {
    timelines.push_back(reply.body.at("timeline").get<Timeline>());
  }
  return timelines;
}

void Cluster::overflow_next_step(int rank) { call("overflow", {{"rank", rank}}); }

Json Cluster::save_arguments(const optimized::CheckpointStore& store) const {
  return {{"folder", std::filesystem::absolute(store.folder())},
          {"identity", store.identity()},
          {"keep", scenario_.checkpoints_kept}};
}

void Cluster::save(const optimized::CheckpointStore& store) { call("save", save_arguments(store)); }

void Cluster::rest() { call("rest"); }

Execution Cluster::describe() {
  const std::vector<Message> replies = call("describe");
  const Json& first = replies[0].body;
  Execution execution{.device = first.at("device"),
                      .matmul = first.at("matmul"),
                      .transport = first.at("transport"),
                      .threads_per_rank = first.at("threads")};
  if (scenario_.training.zero.offload) {
    execution.offload_copies =
        scenario_.training.device == Device::cuda ? "device to host" : "host to host";
  }
  for (const Message& reply : replies) {
    execution.ranks.push_back({.device_state_bytes = reply.body.at("device_bytes"),
                               .host_state_bytes = reply.body.at("host_bytes"),
                               .peak_resident_bytes = reply.body.at("peak_bytes")});
    if (reply.body.contains("peak_gpu_bytes")) {
      execution.ranks.back().peak_gpu_bytes = reply.body["peak_gpu_bytes"].get<int64_t>();
    }
  }
  return execution;
}

}  // namespace twinstep
