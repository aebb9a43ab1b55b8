#include "harness/spec/families/families.h"

namespace twinstep {

// Llama with a norm over each query and key head.
ModelSpec read_qwen3(Config& config) {
  ModelSpec model = read_llama_like(config, {.vocab_size = 151936,
                                             .intermediate_size = 22016,
                                             .kv_heads = 32,
                                             .head_dim = 128,
                                             .max_positions = 32768});
  read_attention_bias(config, model);
  read_qwen_windows(config, model);
  for (LayerSpec& layer : model.layers) layer.attention.qk_norm = true;
  return model;
}

}  // namespace twinstep
