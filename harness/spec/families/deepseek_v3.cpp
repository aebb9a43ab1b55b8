#include "harness/spec/families/families.h"

namespace twinstep {

// Latent attention, and after the first layers routed experts beside shared ones.
ModelSpec read_deepseek_v3(Config& config) {
  const int64_t rotary_dim = config.size("qk_rope_head_dim", 64);
  ModelSpec model = read_llama_like(config, {.vocab_size = 129280,
                                             .hidden_size = 7168,
                                             .intermediate_size = 18432,
                                             .layers = 61,
                                             .heads = 128,
                                             .head_dim = rotary_dim,
                                             .max_positions = 4096});
  read_attention_bias(config, model);
  const int64_t head_dim = config.size("qk_nope_head_dim", 128) + rotary_dim;
  const LatentSpec latent{.query_rank = config.size_or_none("q_lora_rank", 1536),
                          .key_value_rank = config.size("kv_lora_rank", 512),
                          .rotary_dim = rotary_dim,
                          .value_dim = config.size("v_head_dim", 128)};

  const auto count = [&](const char* key, int64_t fallback) -> int64_t {
    return config.resolved[key] = config.settings.integer(key, 0, kMaxLayers).value_or(fallback);
  };
  ExpertsSpec experts =
      read_experts(config, "n_routed_experts", "num_local_experts", {.count = 256, .chosen = 8});
  experts.shared = count("n_shared_experts", 1);
  const MlpSpec sparse{.size = config.size("moe_intermediate_size", 2048), .experts = experts};
  const int64_t dense_layers = count("first_k_dense_replace", 3);
  for (int64_t i = 0; i < std::ssize(model.layers); ++i) {
    model.layers[i].attention.head_dim = head_dim;
    model.layers[i].attention.latent = latent;
    if (i >= dense_layers) model.layers[i].mlp = sparse;
  }

  if (count("moe_layer_freq", 1) != 1) config.settings.expect("moe_layer_freq", "1");
  if (count("num_nextn_predict_layers", 0) > 0) {
    config.notices.emplace_back(
        "the layers of num_nextn_predict_layers are not counted: transformers' model has none");
  }
  config.ignore({"auto_map", "aux_loss_alpha", "ep_size", "n_group", "qk_head_dim",
                 "rope_interleave", "routed_scaling_factor", "scoring_func", "seq_aux",
                 "topk_group", "topk_method"});
  return model;
}

}  // namespace twinstep
