#include "harness/spec/families/families.h"

namespace twinstep {

// Experts with biases, attention sinks, and a sliding window in every other layer.
ModelSpec read_gpt_oss(Config& config) {
  ModelSpec model = read_llama_like(config, {.vocab_size = 201088,
                                             .hidden_size = 2880,
                                             .intermediate_size = 2880,
                                             .layers = 36,
                                             .heads = 64,
                                             .kv_heads = 8,
                                             .head_dim = 64,
                                             .max_positions = 131072,
                                             .norm_eps = 1e-5,
                                             .rope_theta = 150000});
  read_attention_bias(config, model, /*fallback=*/true);
  read_window_by_layer(config, model, 128, [](int64_t layer) { return layer % 2 == 0; });
  const ExpertsSpec experts =
      read_experts(config, "num_local_experts", "num_experts", {.count = 128, .chosen = 4});
  for (LayerSpec& layer : model.layers) {
    layer.attention.sinks = true;
    layer.mlp.bias = true;
    layer.mlp.experts = experts;
  }
  config.ignore({"experts_per_token", "initial_context_length", "swiglu_limit"});
  return model;
}

}  // namespace twinstep
