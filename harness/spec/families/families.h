#pragma once

// Each family is a file of this folder, named after its `model_type`, and a line here.

#include "harness/spec/families/decoder.h"

namespace twinstep {

ModelSpec read_deepseek_v3(Config& config);
ModelSpec read_gemma3_text(Config& config);
ModelSpec read_gpt2(Config& config);
ModelSpec read_gpt_oss(Config& config);
ModelSpec read_llama(Config& config);
ModelSpec read_mistral(Config& config);
ModelSpec read_mixtral(Config& config);
ModelSpec read_phi3(Config& config);
ModelSpec read_qwen2(Config& config);
ModelSpec read_qwen3(Config& config);
ModelSpec read_qwen3_moe(Config& config);

struct Family {
  const char* model_type;
  const char* architecture;  // transformers' class
  ModelSpec (*read)(Config&);
  ConfigUse use = ConfigUse::train;  // `count`: the trainers lack some of its features
};

inline constexpr std::array kFamilies{
    Family{"llama", "LlamaForCausalLM", read_llama},
    Family{"gemma3_text", "Gemma3ForCausalLM", read_gemma3_text},
    Family{"gpt2", "GPT2LMHeadModel", read_gpt2},
    Family{"mistral", "MistralForCausalLM", read_mistral},
    Family{"phi3", "Phi3ForCausalLM", read_phi3},
    Family{"qwen2", "Qwen2ForCausalLM", read_qwen2},
    Family{"qwen3", "Qwen3ForCausalLM", read_qwen3},
    Family{"deepseek_v3", "DeepseekV3ForCausalLM", read_deepseek_v3, ConfigUse::count},
    Family{"gpt_oss", "GptOssForCausalLM", read_gpt_oss, ConfigUse::count},
    Family{"mixtral", "MixtralForCausalLM", read_mixtral, ConfigUse::count},
    Family{"qwen3_moe", "Qwen3MoeForCausalLM", read_qwen3_moe, ConfigUse::count}};

}  // namespace twinstep
