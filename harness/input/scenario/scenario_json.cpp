#include "harness/input/scenario/scenario.h"
#include "harness/input/scenario/training_config.h"
#include "harness/spec/families/model_config.h"

namespace twinstep {
namespace {

template <typename T>
void set_if(Json& table, const char* key, const std::optional<T>& value) {
  if (value) table[key] = *value;
}

void set_path_if(Json& table, const std::optional<Path>& path, const char* key = "path") {
  if (path) table[key] = std::filesystem::weakly_canonical(std::filesystem::absolute(*path));
}

Json event_json(const ScriptEvent& event) {
  Json json{{"after_step", event.after_step}, {"do", name_of(event.action)}};
  if (event.action != Action::restart) json["rank"] = event.rank;
  if (event.in_save) json["in_save"] = true;
  set_if(json, "ranks", event.ranks);
  set_if(json, "stage", event.stage);
  return json;
}

}  // namespace

Json scenario_json(const Scenario& scenario) {
  const TrainingSpec& training = scenario.training;
  Json json{{"description", scenario.description},
            {"seed", training.seed},
            {"steps", training.steps},
            {"precision", name_of(training.precision)},
            {"device", name_of(training.device)},
            {"matmul", name_of(training.matmul)},
            {"fused_kernels", training.fused_kernels},
            {"fused_optimizer", training.fused_optimizer},
            {"recompute", training.recompute},
            {"model", model_config_json(training.model)},
            {"data",
             {{"prompt_field", scenario.data.prompt_field},
              {"completion_field", scenario.data.completion_field},
              {"shuffle", training.shuffle},
              {"max_length", scenario.data.max_length},
              {"overlong", name_of(scenario.data.overlong)}}},
            {"batch",
             {{"documents", training.batch.documents},
              {"micro_batch_tokens", training.batch.micro_batch_tokens},
              {"packing", training.batch.packing},
              {"share_prefixes", training.batch.share_prefixes}}},
            {"loss", loss_json(training)},
            {"optimizer", optimizer_json(training.optimizer)},
            {"zero",
             {{"ranks", training.zero.ranks},
              {"stage", training.zero.stage},
              {"offload", training.zero.offload},
              {"overlap", training.zero.overlap},
              {"late_copies", training.zero.late_copies},
              {"stall_seconds", scenario.stall_seconds},
              {"timeout_seconds", scenario.timeout_seconds}}},
            {"checkpoint", {{"keep", scenario.checkpoints_kept}}},
            {"events", Json::array()},
            {"expect", Json::object()}};
  set_if(json, "threads", scenario.threads);
  if (training.deterministic) json["deterministic"] = true;
  if (!scenario.timed) json["timed"] = false;
  if (training.earlier_flops != 0) json["earlier_flops"] = training.earlier_flops.decimal();
  if (!scenario.fault.empty())
    json.update({{"fault", scenario.fault}, {"fault_size", scenario.fault_size}});
  if (!scenario.data.path) json["data"]["masking"] = name_of(scenario.data.masking);
  if (scenario.data.prompt_length > 0) {
    json["data"].update(
        {{"group_size", scenario.data.group_size}, {"prompt_length", scenario.data.prompt_length}});
  }
  set_path_if(json["model"], scenario.model_path);
  set_path_if(json["data"], scenario.data.path);
  if (scenario.data.path) json["data"]["tokenizer"] = "bytes";
  set_path_if(json["data"], scenario.data.tokenizer, "tokenizer");
  set_path_if(json["data"], scenario.data.chat_template, "chat_template");
  if (!scenario.data.ignore_fields.empty())
    json["data"]["ignore_fields"] = scenario.data.ignore_fields;
  set_if(json["data"], "limit", scenario.data.limit);
  set_if(json["data"], "min_length", scenario.data.min_length);
  set_if(json["checkpoint"], "every", scenario.checkpoint_every);
  set_if(json["expect"], "min_speedup", scenario.min_speedup);
  for (const ScriptEvent& event : scenario.events) json["events"].push_back(event_json(event));
  return json;
}

}  // namespace twinstep
