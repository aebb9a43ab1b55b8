#include "harness/scenario/model_folder.h"

#include "harness/contract/safetensors.h"
#include "harness/scenario/model_config.h"

namespace twinstep {

void write_model_folder(const Path& folder, const ModelSpec& model, const TensorMap& weights) {
  Json config = model_config_json(model);
  config["architectures"] = {model.family == Family::llama ? "LlamaForCausalLM"
                                                           : "GPT2LMHeadModel"};
  config["torch_dtype"] = "float32";
  // Left out, they would default to the ids of another vocabulary.
  config["bos_token_id"] = config["eos_token_id"] = nullptr;
  write_safetensors(folder / "model.safetensors", weights);
  write_atomically(folder / "config.json", {to_text(config, 2), "\n"});
}

}  // namespace twinstep
