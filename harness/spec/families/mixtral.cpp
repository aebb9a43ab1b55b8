#include "harness/spec/families/families.h"

namespace twinstep {

// Mistral with experts in every layer.
ModelSpec read_mixtral(Config& config) {
  ModelSpec model = read_llama_like(config, {.intermediate_size = 14336,
                                             .kv_heads = 8,
                                             .max_positions = 131072,
                                             .norm_eps = 1e-5,
                                             .rope_theta = 1e6});
  read_window(config, model, std::nullopt);
  const ExpertsSpec experts =
      read_experts(config, "num_local_experts", "num_experts", {.count = 8, .chosen = 2});
  for (LayerSpec& layer : model.layers) layer.mlp.experts = experts;
  return model;
}

}  // namespace twinstep
