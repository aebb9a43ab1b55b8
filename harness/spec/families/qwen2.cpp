#include "harness/spec/families/families.h"

namespace twinstep {

// Llama with biases on q, k and v alone.
ModelSpec read_qwen2(Config& config) {
  ModelSpec model = read_llama_like(
      config,
      {.vocab_size = 151936, .intermediate_size = 22016, .kv_heads = 32, .max_positions = 32768});
  read_qwen_windows(config, model);
  for (LayerSpec& layer : model.layers) layer.attention.qkv_bias = true;
  return model;
}

}  // namespace twinstep
