#include "harness/input/scenario/model_folder.h"

#include "harness/io/safetensors.h"
#include "harness/spec/families/model_config.h"

namespace twinstep {

void write_model_folder(const Path& folder, const ModelSpec& model, const TensorMap& weights) {
  Json config = model_config_json(model);
  constexpr std::array kClasses{"LlamaForCausalLM", "Qwen2ForCausalLM", "MistralForCausalLM"};
  config["architectures"] = {model.family == Family::llama
                                 ? kClasses.at(static_cast<size_t>(model.kind))
                                 : "GPT2LMHeadModel"};
  config["torch_dtype"] = "float32";
  // Left out, they would default to the ids of another vocabulary.
  config["bos_token_id"] = config["eos_token_id"] = nullptr;
  write_safetensors(folder / "model.safetensors", weights);
  write_atomically(folder / "config.json", {to_text(config, 2), "\n"});
}

void copy_tokenizer(const Path& from, const Path& to) {
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
                           "chat_template.jinja"}) {
    if (!std::filesystem::exists(from / name) || std::filesystem::exists(to / name)) continue;
    write_atomically(to / name, {read_text(from / name)});
  }
}

}  // namespace twinstep
