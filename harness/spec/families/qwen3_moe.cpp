#include "harness/spec/families/families.h"

#include <algorithm>

namespace twinstep {

// Qwen3 with experts in every `decoder_sparse_step`-th layer.
ModelSpec read_qwen3_moe(Config& config) {
  ModelSpec model = read_llama_like(config, {.vocab_size = 151936,
                                             .hidden_size = 2048,
                                             .intermediate_size = 6144,
                                             .layers = 24,
                                             .kv_heads = 4,
                                             .max_positions = 32768});
  read_attention_bias(config, model);
  if (config.flag("use_sliding_window", false)) read_window(config, model, 4096);
  config.ignore({"sliding_window", "max_window_layers"});

  const MlpSpec sparse{.size = config.size("moe_intermediate_size", 768),
                       .experts = read_experts(config, "num_experts", "num_local_experts",
                                               {.count = 128, .chosen = 8})};
  const int64_t period = config.size("decoder_sparse_step", 1, kMaxLayers);
  const Json dense = config.resolved["mlp_only_layers"] = config.settings.raw("mlp_only_layers");
  for (int64_t i = 0; i < std::ssize(model.layers); ++i) {
    model.layers[i].attention.qk_norm = true;
    if ((i + 1) % period == 0 && std::ranges::count(dense, Json(i)) == 0)
      model.layers[i].mlp = sparse;
  }
  return model;
}

}  // namespace twinstep
