#include "harness/spec/families/families.h"

namespace twinstep {

// RMSNorm, rotary positions and SwiGLU, with optional biases.
ModelSpec read_llama(Config& config) {
  ModelSpec model = read_llama_like(config, {});
  read_attention_bias(config, model);
  const bool mlp_bias = config.flag("mlp_bias", false);
  for (LayerSpec& layer : model.layers) layer.mlp.bias = mlp_bias;
  return model;
}

}  // namespace twinstep
